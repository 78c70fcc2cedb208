//! Each simulated node has a Node, a token and a connection of its own.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use std::time::Duration;

use anyhow::{Result, bail};
use futures::{StreamExt, TryStreamExt};
use giveway_api::{NodeReport, Reclaimable, wire};
use giveway_cluster::client::{ClientOptions, ReporterClient};
use giveway_cluster::protocol::{PERIOD, RETRY_MIN, ReportRequest, VERSION};
use giveway_common::backoff::Backoff;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use k8s_openapi::api::core::v1::Node;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{Config, watcher};
use kube::{Api, Client, ResourceExt};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use reqwest::ClientBuilder;
use reqwest::header::{AUTHORIZATION, HeaderMap};
use rustls::pki_types::PrivatePkcs1KeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior};

/// One process makes every node's half of the handshakes, so they cannot all come at once.
const JOINING: Duration = Duration::from_secs(60);
const BATCH_CPU: &str = "kubernetes.io/batch-cpu";

pub struct Swarm {
    offers: Vec<watch::Sender<u64>>,
    /// Each node's advertised CPU, as a watch on the API sees it.
    advertised: Vec<AtomicU64>,
    pub reports: AtomicU64,
    pub failures: AtomicU64,
}

/// It has as many labels, conditions and images as a real one.
fn node(index: usize) -> Value {
    let name = format!("node-{index}");
    let label = |key: &str| (format!("example.org/{key}"), json!(format!("{key}-{}", index % 7)));
    let labels = serde_json::Map::from_iter(
        ["zone", "region", "type", "pool", "os", "arch", "rack", "team"].map(label),
    );
    let conditions = ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"]
        .map(|kind| json!({ "type": kind, "status": "True" }));
    let images = Vec::from_iter(
        (0..10).map(|n| json!({ "names": [format!("example.org/image-{n}@sha256:{n:064}")] })),
    );
    json!({ "metadata": { "name": name, "labels": labels }, "status": { "conditions": conditions, "images": images } })
}

impl Swarm {
    pub async fn create(client: &Client, nodes: usize, offer: u64) -> Result<Arc<Swarm>> {
        let create = |object: Value| async move {
            let request =
                hyper::Request::post("/api/v1/nodes").header("content-type", "application/json");
            client.request_text(request.body(object.to_string().into_bytes())?).await?;
            anyhow::Ok(())
        };
        futures::stream::iter((0..nodes).map(node))
            .map(create)
            .buffer_unordered(16)
            .try_collect::<()>()
            .await?;
        let swarm = Arc::new(Swarm {
            offers: (0..nodes).map(|_| watch::Sender::new(offer)).collect(),
            advertised: (0..nodes).map(|_| AtomicU64::new(0)).collect(),
            reports: AtomicU64::new(0),
            failures: AtomicU64::new(0),
        });
        let (seen, changes) =
            (Arc::clone(&swarm), watcher(Api::<Node>::all(client.clone()), Config::default()));
        tokio::spawn(changes.default_backoff().applied_objects().for_each(move |node| {
            node.ok().and_then(|node| seen.note(&node));
            async {}
        }));
        Ok(swarm)
    }

    fn note(&self, node: &Node) -> Option<()> {
        let index: usize = node.name_any().strip_prefix("node-")?.parse().ok()?;
        let text =
            node.status.as_ref()?.allocatable.as_ref()?.get(BATCH_CPU)?.0.replace('k', "000");
        self.advertised.get(index)?.store(text.parse().ok()?, Relaxed);
        Some(())
    }

    pub fn count(&self, nodes: Range<usize>, predicate: impl Fn(u64) -> bool) -> usize {
        self.advertised[nodes].iter().filter(|millis| predicate(millis.load(Relaxed))).count()
    }

    pub fn offer(&self, nodes: Range<usize>, millis: u64) {
        self.offers[nodes].iter().for_each(|offer| _ = offer.send_replace(millis));
    }

    /// Signed with the API server's own key, as it would sign them.
    pub async fn tokens(&self, client: &Client, key: &Path) -> Result<Vec<String>> {
        let keys: Value =
            client.request(hyper::Request::get("/openid/v1/jwks").body(Vec::new())?).await?;
        let header = Header {
            kid: keys["keys"][0]["kid"].as_str().map(str::to_owned),
            ..Header::new(Algorithm::RS256)
        };
        let key =
            EncodingKey::from_rsa_der(PrivatePkcs1KeyDer::from_pem_file(key)?.secret_pkcs1_der());
        let sign = |index| {
            let claims = json!({
                "iss": "https://kubernetes.default.svc",
                "sub": "system:serviceaccount:giveway:giveway-link",
                "aud": ["giveway"],
                "exp": jsonwebtoken::get_current_timestamp() + 7200,
                "kubernetes.io": { "node": { "name": format!("node-{index}") } },
            });
            Ok(jsonwebtoken::encode(&header, &claims, &key)?)
        };
        (0..self.offers.len()).map(sign).collect()
    }

    /// As behind a Service, each connection goes to the first of the `replicas` that is up.
    pub fn start(
        self: &Arc<Self>,
        access: &ClientOptions,
        replicas: [SocketAddr; 2],
        tokens: Vec<String>,
    ) -> Result<()> {
        let (_, files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        if files < tokens.len() as u64 + 512 {
            bail!("{files} open files are too few: raise `ulimit -Hn`");
        }
        setrlimit(Resource::RLIMIT_NOFILE, files, files)?;
        for (index, token) in tokens.into_iter().enumerate() {
            let headers =
                HeaderMap::from_iter([(AUTHORIZATION, format!("Bearer {token}").parse()?)]);
            let address = IpAddr::V4(Ipv4Addr::from(0x7f01_0000 + index as u32));
            let customize = move |builder: ClientBuilder| {
                builder
                    .resolve_to_addrs("localhost", &replicas)
                    .default_headers(headers.clone())
                    .local_address(address)
            };
            tokio::spawn(
                Arc::clone(self)
                    .report(index, ReporterClient::with_builder(access.clone(), customize)?),
            );
        }
        Ok(())
    }

    /// Reports as a link does: once each period, and at once when the offer has fallen.
    async fn report(self: Arc<Self>, index: usize, mut client: ReporterClient) {
        let (mut offer, mut noise) =
            (self.offers[index].subscribe(), fastrand::Rng::with_seed(index as u64));
        let mut period =
            tokio::time::interval_at(Instant::now() + JOINING.mul_f64(noise.f64()), PERIOD);
        period.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut sent = 0;
        loop {
            tokio::select! { _ = period.tick() => {}, _ = offer.wait_for(|&millis| millis < sent) => {} }
            sent = *offer.borrow();
            let mut wobble = |amount: u64| (amount as f64 * (0.98 + 0.04 * noise.f64())) as u64;
            let report = wire!(NodeReport {
                version: VERSION,
                reclaimable: wire!(Reclaimable {
                    cpu_millis: wobble(sent),
                    memory_bytes: wobble(sent << 22)
                }),
                runq_p99_ns: Some(wobble(200_000)),
                io_p99_ns: Some(wobble(2_000_000)),
            });
            let request = ReportRequest {
                version: VERSION,
                node: format!("node-{index}"),
                report,
                ..ReportRequest::default()
            };
            let mut backoff = Backoff::new(RETRY_MIN, PERIOD);
            while client.send(request.clone()).await.is_err() {
                self.failures.fetch_add(1, Relaxed);
                tokio::time::sleep(backoff.next_delay().mul_f64(0.5 + fastrand::f64() / 2.0)).await;
                if *offer.borrow() < sent {
                    break;
                }
            }
            self.reports.fetch_add(1, Relaxed);
        }
    }
}
