//! Compiles the BPF programs and generates their skeletons and bindings.

fn main() -> anyhow::Result<()> {
    for (source, name) in [
        ("bpf/probes.bpf.c", "probes"),
        ("bpf/cgroup_stats.bpf.c", "cgroup_stats"),
        ("bpf/network.bpf.c", "traffic"),
        ("bpf/shaper.bpf.c", "shaper"),
        ("bpf/disk_space.bpf.c", "space"),
        ("bpf/locks.bpf.c", "locks"),
        ("bpf/trace.bpf.c", "trace"),
        ("scheds/bpf/sched.bpf.c", "sched"),
    ] {
        scx_cargo::BpfBuilder::new()?
            .add_include_path("bpf")
            .add_cflag("-Wall")
            .add_cflag("-Werror")
            .enable_intf("bpf/intf.h", "intf.rs")
            .enable_skel(source, name)
            .build()?;
    }
    Ok(())
}
