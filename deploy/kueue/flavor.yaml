# The flavor that stands for lent capacity.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: giveway}
