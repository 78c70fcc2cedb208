//! Rules that give a class to cgroups, or to processes by their command line.

use std::path::Path;

use giveway_api::Class;
use globset::GlobMatcher;
use nix::unistd::User;
use serde::Deserialize;

use super::selector::{PathPattern, Selector, UnitPattern, compile};

/// Distributions give lower ids to the system's own accounts.
const FIRST_ORDINARY_UID: u32 = 1000;

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "WrittenRule")]
pub struct Rule {
    target: Target,
    pub class: Class,
    pub priority: Option<i32>,
}

#[derive(Clone, Debug)]
enum Target {
    Cgroups(Selector),
    Processes(CommandRule),
}

#[derive(Clone, Debug)]
pub struct CommandRule {
    pattern: GlobMatcher,
    user: Option<u32>,
    pub class: Class,
}

impl Rule {
    pub fn matches(&self, cgroup: &Path) -> bool {
        matches!(&self.target, Target::Cgroups(selector) if selector.matches(cgroup))
    }

    pub fn for_commands(&self) -> Option<&CommandRule> {
        match &self.target {
            Target::Processes(rule) => Some(rule),
            Target::Cgroups(_) => None,
        }
    }
}

impl CommandRule {
    /// Anyone can choose a command line, so an ordinary user's is promoted only by name.
    pub fn matches(&self, words: &[String], uid: u32) -> bool {
        let may_be_anyone = self.class != Class::Latency || uid < FIRST_ORDINARY_UID;
        let Some((program, arguments)) = words.split_first() else { return false };
        // A program that sets its own title puts all of it in the first word.
        let path_end = program.find(' ').unwrap_or(program.len());
        let name = &program[program[..path_end].rfind('/').map_or(0, |slash| slash + 1)..];
        self.user.map_or(may_be_anyone, |user| user == uid)
            && [program, name].into_iter().any(|first| {
                let line = arguments.iter().fold(first.to_owned(), |line, word| line + " " + word);
                self.pattern.is_match(line.trim_end())
            })
    }
}

impl PartialEq for CommandRule {
    fn eq(&self, other: &Self) -> bool {
        (self.pattern.glob(), self.user, self.class)
            == (other.pattern.glob(), other.user, other.class)
    }
}

impl std::fmt::Display for CommandRule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} of user {:?} is {}", self.pattern.glob(), self.user, self.class)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenRule {
    path: Option<PathPattern>,
    unit: Option<UnitPattern>,
    command: Option<String>,
    user: Option<String>,
    class: Class,
    priority: Option<i32>,
}

impl TryFrom<WrittenRule> for Rule {
    type Error = String;

    fn try_from(rule: WrittenRule) -> Result<Rule, String> {
        const ONE_TARGET: &str = "a rule needs one of `path`, `unit` and `command`";
        let WrittenRule { path, unit, command, user, class, priority } = rule;
        if priority.is_some() && (class != Class::Batch || command.is_some()) {
            return Err("only a batch rule with a `path` or a `unit` can have a `priority`".into());
        }
        let target = match command.as_deref().map(str::trim) {
            None if user.is_some() => return Err("`user` goes with `command`".into()),
            None => Target::Cgroups(Selector::of(path, unit).ok_or(ONE_TARGET)?),
            Some(_) if path.is_some() || unit.is_some() => return Err(ONE_TARGET.into()),
            Some(command) if command.trim_matches('*').is_empty() => {
                return Err(format!("the command {command:?} names no program"));
            }
            Some(command) => Target::Processes(CommandRule {
                pattern: compile(command, false)?,
                user: user.as_deref().map(uid_of).transpose()?,
                class,
            }),
        };
        Ok(Rule { target, class, priority })
    }
}

fn uid_of(user: &str) -> Result<u32, String> {
    let by_name = || User::from_name(user.trim()).ok().flatten().map(|user| user.uid.as_raw());
    user.trim().parse().ok().or_else(by_name).ok_or_else(|| format!("there is no user {user:?}"))
}

/// The `[[rule]]` tables of a config.
#[cfg(test)]
pub fn rules_of(config: &str) -> Vec<Rule> {
    let tables = giveway_common::syntax::parse::<std::collections::BTreeMap<String, _>>(config);
    tables.unwrap().remove("rule").unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::rules_of;

    fn matches(settings: &str, words: &[&str], uid: u32) -> bool {
        let rules = rules_of(&format!("[[rule]]\n{settings}"));
        let words: Vec<_> = words.iter().map(|word| word.to_string()).collect();
        rules[0].for_commands().unwrap().matches(&words, uid)
    }

    #[test]
    fn a_command_matches_with_or_without_its_directory() {
        let rule = "command = 'redis-server *'\nclass = 'latency'";
        assert!(matches(rule, &["/usr/bin/redis-server", "/etc/redis.conf"], 0));
        assert!(matches(rule, &["/usr/bin/redis-server unixsocket:/run/r.sock", ""], 0));
        assert!(!matches(rule, &["vi", "/usr/bin/redis-server", "x"], 0));
        assert!(!matches(rule, &[], 0));
    }

    #[test]
    fn an_ordinary_user_is_promoted_only_by_name() {
        assert!(!matches("command = 'db'\nclass = 'latency'", &["db"], 1000));
        assert!(matches("command = 'db'\nclass = 'batch'", &["db"], 1000));
        assert!(matches("command = 'db'\nclass = 'latency'\nuser = '1000'", &["db"], 1000));
        assert!(!matches("command = 'db'\nclass = 'latency'\nuser = 'root'", &["db"], 5));
    }
}
