// An NRI plugin that sets the CPU and memory limits of each batch container, as Koordinator's does.
package main

import (
	"context"
	"log"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
)

type plugin struct{}

func (plugin) CreateContainer(_ context.Context, pod *api.PodSandbox, _ *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	adjustment := &api.ContainerAdjustment{}
	if pod.Labels["giveway/class"] == "batch" {
		adjustment.SetLinuxCPUShares(102)
		adjustment.SetLinuxCPUPeriod(100_000)
		adjustment.SetLinuxCPUQuota(70_000)
		adjustment.SetLinuxMemoryLimit(64 << 20)
		log.Printf("adjusted %s", pod.Name)
	}
	return adjustment, nil, nil
}

func main() {
	connection, err := stub.New(plugin{}, stub.WithPluginName("second"), stub.WithPluginIdx("00"))
	if err == nil {
		err = connection.Run(context.Background())
	}
	log.Fatal(err)
}
