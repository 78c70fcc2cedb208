//! Moves a batch pod's `emptyDir` volumes to a StorageClass. Kubernetes deletes such a volume with its pod.

use anyhow::{Result, ensure};
use clap::Args;
use serde_json::{Value, json};

use crate::kubernetes::quantity;

/// Unlike an `emptyDir`, a new volume is writable only by root and by the pod's `fsGroup`.
const FS_GROUP: u32 = 65534;
/// Says that the pod's `fsGroup` is giveway's.
const FS_GROUP_ANNOTATION: &str = "giveway/fs-group";
/// An `fsGroup` changes nothing in these that outlasts the pod.
const OWN_KINDS: [&str; 7] =
    ["configMap", "downwardAPI", "emptyDir", "ephemeral", "hostPath", "projected", "secret"];
const GROUP_READ: u64 = 0o040;

#[derive(Args)]
#[group(id = "remote-scratch")]
pub struct RemoteScratch {
    /// The StorageClass to which the webhook moves batch pods' emptyDir volumes
    #[arg(long = "scratch-class", value_name = "NAME", requires = "webhook")]
    pub storage_class: Option<String>,
    /// The size of such a volume, unless it has a sizeLimit
    #[arg(long = "scratch-size", value_name = "QUANTITY", default_value = "10Gi", value_parser = size)]
    pub size: String,
}

fn size(text: &str) -> Result<String> {
    let is_size = (1..u64::MAX).contains(&quantity::parse(text.trim(), 1.0));
    ensure!(is_size, "it must be a quantity as Kubernetes writes it, such as 10Gi");
    Ok(text.trim().to_owned())
}

impl RemoteScratch {
    /// Returns a warning if the volumes must stay on the node.
    pub fn rewrite(&self, pod: &mut Value) -> Result<Option<String>> {
        let (Some(class), Some(volumes)) = (&self.storage_class, pod["spec"]["volumes"].as_array())
        else {
            return Ok(None);
        };
        let may_add_group = volumes.iter().all(ignores_fs_group);
        // A later webhook has added such a volume.
        ensure!(
            may_add_group || pod["metadata"]["annotations"][FS_GROUP_ANNOTATION].is_null(),
            "for its remote scratch, this pod needs an fsGroup of its own"
        );
        let stay = |why| {
            Ok(Some(format!("this pod's emptyDir volumes stay on its node, as it has {why}")))
        };
        if !volumes.iter().any(is_on_disk) {
            return Ok(None);
        } else if pod["spec"]["nodeName"].as_str().is_some_and(|name| !name.is_empty()) {
            // Many classes make a volume only when the scheduler asks.
            return stay("a nodeName");
        } else if pod["spec"]["securityContext"]["fsGroup"].is_null() {
            if !may_add_group {
                return stay("no fsGroup");
            }
            pod["spec"]["securityContext"]["fsGroup"] = FS_GROUP.into();
            pod["metadata"]["annotations"][FS_GROUP_ANNOTATION] = "added".into();
        }
        let volumes = pod["spec"]["volumes"].as_array_mut().into_iter().flatten();
        for volume in volumes.filter(|it| is_on_disk(it)) {
            let limit = volume["emptyDir"]["sizeLimit"].as_str().filter(|&limit| limit != "0");
            let claim = json!({
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": class,
                "resources": { "requests": { "storage": limit.unwrap_or(&self.size) } },
            });
            *volume = json!({ "name": volume["name"], "ephemeral": { "volumeClaimTemplate": { "spec": claim } } });
        }
        Ok(None)
    }
}

fn ignores_fs_group(volume: &Value) -> bool {
    OWN_KINDS.iter().any(|kind| volume[kind].is_object()) && !has_private_file(volume)
}

/// An `fsGroup` would let its group read it, and ssh refuses such a key.
fn has_private_file(value: &Value) -> bool {
    let is_private = |key| value[key].as_u64().is_some_and(|mode| mode & GROUP_READ == 0);
    match value {
        Value::Array(items) => items.iter().any(has_private_file),
        Value::Object(fields) => {
            ["mode", "defaultMode"].into_iter().any(is_private)
                || fields.values().any(has_private_file)
        }
        _ => false,
    }
}

fn is_on_disk(volume: &Value) -> bool {
    volume["emptyDir"].is_object()
        && volume["emptyDir"]["medium"].as_str().is_none_or(str::is_empty)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_lasting_volume_and_no_private_file_gets_a_new_group() -> Result<()> {
        let scratch = RemoteScratch { storage_class: Some("far".into()), size: "1Gi".into() };
        for other in [
            json!({ "persistentVolumeClaim": {} }),
            json!({ "secret": { "items": [{ "mode": 0o400 }] } }),
        ] {
            let before = json!({ "spec": { "volumes": [{ "emptyDir": {} }, other] } });
            let mut pod = before.clone();
            assert!(scratch.rewrite(&mut pod)?.is_some_and(|warning| warning.contains("fsGroup")));
            assert_eq!(pod, before);
            pod["spec"]["securityContext"]["fsGroup"] = 7.into();
            assert_eq!(scratch.rewrite(&mut pod)?, None);
            assert!(pod["spec"]["volumes"][0]["ephemeral"].is_object());

            let mut pod = json!({ "spec": { "volumes": [{ "emptyDir": {} }, { "secret": {} }] } });
            assert_eq!([scratch.rewrite(&mut pod)?, scratch.rewrite(&mut pod)?], [None, None]);
            pod["spec"]["volumes"][1] = other;
            assert!(scratch.rewrite(&mut pod).is_err());
        }
        Ok(())
    }

    #[test]
    fn a_size_is_a_quantity() {
        assert_eq!(
            [" 10Gi", "10GB", "0", ""].map(|text| size(text).is_ok()),
            [true, false, false, false]
        );
    }
}
