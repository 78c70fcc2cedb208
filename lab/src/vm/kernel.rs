//! Finds a kernel image, its config and its modules.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::command::output_of;

/// The kernels with sched_ext that `tools/lib/fetch-kernel` provides.
pub const SCHED_EXT_KERNELS: [&str; 3] = ["6.12", "6.18", "7.3"];
/// Debian's own build, which has no sched_ext.
pub const FALLBACK_KERNEL: &str = "6.12-debian";
/// Debian's build for arm64. Its guest has a small root of its own, and sees none of the host's files.
pub const ARM64_KERNEL: &str = "6.18-arm64";
/// The kernel of the reference figures.
pub const DEFAULT_KERNEL: &str = "6.18";

/// What the guest needs to reach the host's files and its disks.
const BOOT_MODULES: [&str; 5] = ["virtio_pci", "9pnet_virtio", "9p", "overlay", "virtio_blk"];

/// A kernel to boot.
#[derive(Clone, Debug)]
pub struct Kernel {
    pub(super) image: PathBuf,
    pub(super) config: Option<PathBuf>,
    /// The directory above `lib/modules`, and the release.
    modules: Option<(PathBuf, String)>,
}

impl Kernel {
    /// Takes the name of a test kernel, which it fetches once, or the path of an image.
    pub fn find(name: &str) -> Result<Kernel> {
        if SCHED_EXT_KERNELS.contains(&name) || [FALLBACK_KERNEL, ARM64_KERNEL].contains(&name) {
            let mut fetch = Command::new(crate::checkout()?.join("tools/lib/fetch-kernel"));
            return Kernel::at(Path::new(
                output_of(fetch.arg(name).stderr(Stdio::inherit()))?.trim(),
            ));
        }
        ensure!(
            Path::new(name).is_file(),
            "{name:?} is neither a kernel image nor one of {}, {FALLBACK_KERNEL}, {ARM64_KERNEL}",
            SCHED_EXT_KERNELS.join(", ")
        );
        Kernel::at(Path::new(name))
    }

    /// Understands `ROOT/boot/vmlinuz-RELEASE`, `ROOT/lib/modules/RELEASE/vmlinuz` and a build tree.
    fn at(image: &Path) -> Result<Kernel> {
        let image = image.canonicalize().with_context(|| format!("cannot read {image:?}"))?;
        let name =
            |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let dir = image.parent().context("an image is in a directory")?;
        let release =
            name(&image).strip_prefix("vmlinuz-").map_or_else(|| name(dir), str::to_owned);
        let configs = [format!("config-{release}"), "config".into(), "../../../.config".into()];
        let root = dir.ancestors().find(|root| root.join("lib/modules").join(&release).is_dir());
        Ok(Kernel {
            config: configs.iter().map(|file| dir.join(file)).find(|path| path.is_file()),
            modules: root.map(|root| (root.to_owned(), release)),
            image,
        })
    }

    pub(super) fn module_dir(&self) -> Option<PathBuf> {
        self.modules.as_ref().map(|(root, release)| root.join("lib/modules").join(release))
    }

    /// The modules to load at boot, each after those that it depends on.
    pub(super) fn boot_modules(&self) -> Result<Vec<PathBuf>> {
        let Some((root, release)) = &self.modules else { return Ok(Vec::new()) };
        let mut modprobe = Command::new("modprobe");
        modprobe.args(["--show-depends", "--all", "-C", "/dev/null", "-S", release, "-d"]);
        let listing = output_of(modprobe.arg(root).args(BOOT_MODULES))?;
        let mut modules = Vec::new();
        for path in listing.lines().filter_map(|line| line.strip_prefix("insmod ")) {
            let path = PathBuf::from(path.trim_end());
            if !modules.contains(&path) {
                modules.push(path);
            }
        }
        Ok(modules)
    }
}
