//! What the kubelet keeps from batch pods is not lent.

use super::*;

impl Cluster {
    /// Restarts the kubelet with these lines added to its config, and with no others from before.
    fn configure_kubelet(&self, lines: &str) -> Result<()> {
        let script = format!(
            "cd /node; sed -i '/^# Added/,$d' kubelet.yaml; printf '# Added\\n{lines}' >> kubelet.yaml
            kill -9 $(cat kubelet.pid); rm kubelet.pid kubelet/cpu_manager_state; restart kubelet"
        );
        self.node.sh(&script).map(drop)
    }

    fn online(&self, resource: &str) -> Result<u64> {
        self.explanation()?[resource]["online"].as_u64().context("the agent has no such budget")
    }
}

#[test]
#[ignore = "in the long form only"]
fn neither_reserved_memory_nor_idle_exclusive_cpus_are_lent() -> Result<()> {
    on_the_node(|cluster| {
        const RESERVED: u64 = 1536 << 20;
        assert!(cluster.online("memory")? < RESERVED);
        cluster.configure_kubelet(r#"cpuManagerPolicy: static\nreservedSystemCPUs: "0"\nsystemReserved: {memory: 1536Mi}\n"#)?;
        wait_until("the reserved memory to count", || Ok(cluster.online("memory")? > RESERVED))?;

        let whole = json!({ "limits": { "cpu": "6", "memory": "32Mi" } });
        cluster.plane.create(&[pod("exclusive", json!({}), REST, whole)])?;
        cluster.until_running("exclusive")?;
        let mut high_readings = 0;
        wait_until("its idle CPUs to count", || {
            sleep(1.0);
            high_readings = if cluster.online("cpu")? >= 6000 { high_readings + 1 } else { 0 };
            Ok(high_readings == 10)
        })?;
        cluster.plane.kubectl("delete pod exclusive")?;
        // Kubelet 1.30 keeps the CPUs of the last pod that it has admitted.
        cluster.plane.create(&[pod("next", json!({}), REST, json!({}))])?;
        cluster.until_running("next")?;
        cluster.plane.kubectl("delete pod next")?;
        wait_until("them to be shared again", || Ok(cluster.online("cpu")? < 4000))?;
        cluster.configure_kubelet("")?;
        // Otherwise the agent would expect such a peak for the rest of the tests.
        let agent = cluster.node.agent()?.agent.pid;
        cluster.node.sh(&format!(
            "kill -STOP {agent}; rm -f /var/lib/giveway/history.json; kill -9 {agent}"
        ))?;
        wait_until("the next agent", || {
            Ok(cluster.node.agent().is_ok_and(|it| it.agent.pid != agent))
        })
    })
}
