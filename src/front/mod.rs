//! `cooper-rate-limit front`: a reverse proxy for Cooper, which supplies the client's address and `Retry-After`.
//!
//! hyper does all parsing and framing. Each [`worker`] is one thread with its own clients and its own connections to
//! Cooper, so a request never crosses threads. A request goes through [`connection`], [`exchange`] and [`upstream`].

mod answers;
mod body;
mod client;
mod connection;
mod download;
mod exchange;
mod headers;
mod limits;
mod listener;
mod refusal;
mod report;
mod shared;
mod upstream;
mod worker;

use crate::net::tls::{Tls, TlsOptions};
use hyper::header::HeaderValue;
use limits::Limits;
use report::Reporter;
pub use report::{FrontEvent, code_of};
use serde::Deserialize;
use shared::{Origin, Shared};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::LocalSet;

/// One worker passes on more requests than Cooper's one JS process can answer.
const MOST_WORKERS: usize = 8;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontSettings {
    /// Every interface if there is none.
    host: Option<String>,
    port: u16,
    target: Origin,
    /// For an https target.
    tls: Option<TlsOptions>,
    /// What the JS runtime trusts, as PEM text.
    roots: String,
    /// Sent to Cooper with every request, under `cooper-rate-limit run`.
    secret: Option<String>,
    limits: Limits,
}

/// Dropping it stops the front at once.
pub struct Front {
    pub address: SocketAddr,
    drains: UnboundedSender<Duration>,
}

impl Front {
    /// `report` is called from the workers' threads. Its last event is `Closed`.
    pub fn start(
        settings: FrontSettings,
        report: impl Fn(FrontEvent) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let FrontSettings { host, port, target, tls, roots, secret, limits } = settings;
        let tls = tls.map(|options| Tls::new(options, roots)).transpose();
        let count = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS);
        let shared = Arc::new(Shared {
            default_host: HeaderValue::from_str(&target.authority).map_err(io::Error::other)?,
            secret: secret.map(HeaderValue::try_from).transpose().map_err(io::Error::other)?,
            target,
            tls: tls.map_err(|invalid| io::Error::other(invalid.0))?,
            limits: limits.within_open_files(),
            clients: (0..count).map(|_| AtomicUsize::new(0)).collect(),
            links: AtomicUsize::new(0),
            reporter: Reporter::new(report),
        });
        let socket = listener::bind(host.as_deref(), port)?;
        let address = socket.local_addr()?;
        let (drains, drain_orders) = unbounded_channel();
        let (workers, inboxes): (Vec<_>, Vec<_>) = (0..count).map(|_| unbounded_channel()).unzip();
        // The first worker's thread also accepts.
        let mut listening = Some((socket, workers, drain_orders));
        for inbox in inboxes {
            let (runtime, shared) =
                (tokio::runtime::Builder::new_current_thread().enable_all().build()?, shared.clone());
            let accept = listening.take().map(|(socket, workers, drain_orders)| {
                let _entered = runtime.enter();
                let socket = tokio::net::TcpListener::from_std(socket)?;
                io::Result::Ok(listener::accept(socket, workers, drain_orders, shared.clone()))
            });
            let accept = accept.transpose()?;
            std::thread::Builder::new().name("rate-limit-front".into()).spawn(move || {
                let tasks = LocalSet::new();
                accept.map(|accept| tasks.spawn_local(accept));
                tasks.block_on(&runtime, worker::run(inbox, shared));
                drop(tasks);
                // A name may still be resolving.
                runtime.shutdown_background();
            })?;
        }
        Ok(Self { address, drains })
    }

    /// Stops listening, lets requests in flight finish, and cuts what is still open after `limit`.
    pub fn drain(&self, limit: Duration) {
        let _ = self.drains.send(limit);
    }
}
