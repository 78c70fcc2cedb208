//! Stands in for the links: sends each node's report every two seconds, to every replica.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::curl;
use crate::rig::wait_until;

/// It stops when dropped.
pub struct FakeLinks(Arc<Mutex<Round>>);

#[derive(Default)]
struct Round {
    urls: Vec<String>,
    ca: String,
    /// Each node's credentials, as arguments to curl, and its last reply.
    nodes: BTreeMap<String, (String, Value)>,
    /// All of each node's request but its name and its ticket.
    requests: BTreeMap<String, Value>,
}

impl Round {
    fn send(&mut self, node: &str) -> Result<()> {
        let ((credentials, reply), request) =
            self.nodes.get_mut(node).zip(self.requests.get_mut(node)).context("no such node")?;
        let arguments = format!("--cacert {} {credentials}", self.ca);
        for url in self.urls.iter().flat_map(|url| [url, url]) {
            request["ticket"] = reply["ticket"].as_str().unwrap_or("").into();
            match curl(&format!("{url}/v1/report"), &arguments, Some(&request.to_string()))? {
                (200, answer) => {
                    *reply = serde_json::from_str(&answer)?;
                    return Ok(());
                }
                (409, answer) => *reply = serde_json::from_str(&answer)?,
                _ => {}
            }
        }
        bail!("no replica took {node}'s report")
    }
}

impl FakeLinks {
    /// `ca` is the file of the reporters' authority.
    pub fn start(ca: String) -> FakeLinks {
        let links = FakeLinks(Arc::new(Round { ca, ..Round::default() }.into()));
        let weak = Arc::downgrade(&links.0);
        std::thread::spawn(move || {
            while let Some(links) = weak.upgrade().map(FakeLinks) {
                let nodes = Vec::from_iter(links.round().requests.keys().cloned());
                nodes.iter().for_each(|node| drop(links.round().send(node)));
                drop(links);
                std::thread::sleep(Duration::from_secs(2));
            }
        });
        links
    }

    fn round(&self) -> MutexGuard<'_, Round> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends to this reporter too.
    pub fn add_replica(&self, url: &str) {
        self.round().urls.push(url.to_owned());
    }

    /// `credentials` are arguments to curl.
    pub fn add_node(&self, node: &str, credentials: String) {
        self.round().nodes.insert(node.to_owned(), (credentials, Value::Null));
    }

    /// Sends a request with these fields now, and from now on. Returns the reply.
    pub fn send(&self, node: &str, mut fields: Value) -> Result<Value> {
        (fields["version"], fields["node"]) = (json!(1), json!(node));
        self.round().requests.insert(node.to_owned(), fields);
        wait_until("a report to be taken", || Ok(self.round().send(node).is_ok()))?;
        Ok(self.reply(node))
    }

    /// The last that the node has had.
    pub fn reply(&self, node: &str) -> Value {
        self.round().nodes[node].1.clone()
    }

    /// The node's credentials.
    pub fn credentials(&self, node: &str) -> String {
        self.round().nodes[node].0.clone()
    }

    /// Sends nothing more for the node.
    pub fn silence(&self, node: &str) {
        self.round().requests.remove(node);
    }
}
