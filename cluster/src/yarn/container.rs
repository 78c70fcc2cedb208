//! A container's id, which is also the name of its cgroup.

use std::fmt;

/// `container_[eEPOCH_]CLUSTER_APPLICATION_ATTEMPT_NUMBER`. It is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ContainerId {
    text: String,
    application: String,
    attempt: u64,
    number: u64,
}

fn number(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|_| digits.len() <= 20 && !digits.starts_with('+'))
}

impl ContainerId {
    pub fn parse(text: &str) -> Option<ContainerId> {
        let parts = Vec::from_iter(text.strip_prefix("container_")?.splitn(6, '_'));
        let rest = match parts.as_slice() {
            [epoch, rest @ ..] if epoch.strip_prefix('e').and_then(number).is_some() => rest,
            all => all,
        };
        let [cluster, application, attempt, last] = rest else { return None };
        number(cluster).and(number(application))?;
        Some(ContainerId {
            text: text.to_owned(),
            application: format!("{cluster}_{application}"),
            attempt: number(attempt)?,
            number: number(last)?,
        })
    }

    /// Returns the first container id among the components of a path or a URL.
    pub fn in_path(path: &str) -> Option<ContainerId> {
        path.split('/').find_map(ContainerId::parse)
    }

    pub fn application(&self) -> String {
        format!("application_{}", self.application)
    }

    pub fn attempt(&self) -> String {
        format!("appattempt_{}_{:06}", self.application, self.attempt)
    }

    /// An application master is its attempt's first container, unless it had to wait for room.
    pub fn is_first(&self) -> bool {
        self.number == 1
    }
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_may_have_an_epoch_and_parts_of_any_width() {
        for text in ["container_17_0005_02_000001", "container_e123_17_0005_02_1"] {
            let id = ContainerId::in_path(&format!("/hadoop-yarn/{text}/inner")).unwrap();
            assert_eq!((id.to_string().as_str(), id.is_first()), (text, true));
            assert_eq!(
                [id.application(), id.attempt()],
                ["application_17_0005", "appattempt_17_0005_000002"]
            );
        }
    }

    #[test]
    fn nothing_else_is_an_id() {
        for rest in [
            "",
            "1_2_3",
            "1_2_3_4_5",
            "e_1_2_3_4",
            "1_2_3_4?x",
            "1_+2_3_4",
            "1_2_3_4.pid",
            "e1_1_2_3_4_5",
        ] {
            assert_eq!(ContainerId::parse(&format!("container_{rest}")), None, "{rest}");
        }
    }
}
