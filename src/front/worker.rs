//! One thread's clients. A regular sweep holds them to the limits, so a request needs no timer of its own.

use super::client::{ClientSocket, Order, Stage};
use super::connection;
use super::limits::Wait;
use super::shared::{Shared, WorkerSeat};
use super::upstream::Upstream;
use crate::net;
use std::net::IpAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::net::TcpStream;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::task::spawn_local;
use tokio_util::task::AbortOnDropHandle;

const SWEEP_EVERY: Duration = Duration::from_millis(250);
/// A connection that has been idle for this long gives up its buffers.
const PARK_AFTER: Duration = Duration::from_secs(1);

pub enum WorkerMessage {
    Client(std::net::TcpStream, IpAddr, WorkerSeat),
    /// With the time at which all that is still open is cut.
    Drain(Instant),
}

/// Dropping it closes the connection.
struct Served {
    client: Weak<ClientSocket>,
    task: AbortOnDropHandle<()>,
}

impl Served {
    fn start(
        socket: std::net::TcpStream,
        address: IpAddr,
        seat: WorkerSeat,
        upstream: &Rc<Upstream>,
    ) -> Option<Self> {
        let socket = TcpStream::from_std(socket).ok()?;
        net::set_options(&socket).ok()?;
        let client = Rc::new(ClientSocket::new(socket, address, seat));
        let weak = Rc::downgrade(&client);
        Some(Self {
            client: weak,
            task: AbortOnDropHandle::new(spawn_local(connection::serve(client, upstream.clone()))),
        })
    }

    /// Whether the connection stays open.
    fn sweep(&self, now: Instant, patience: impl Fn(Wait) -> Duration) -> bool {
        let Some(client) = self.client.upgrade().filter(|_| !self.task.is_finished()) else { return false };
        let waited = |wait| client.waiting_since(wait).map(|since| now.saturating_duration_since(since));
        let is_late = |wait| waited(wait).is_some_and(|waited| waited >= patience(wait));
        if is_late(Wait::Request) || is_late(Wait::Read) || client.has_hung_up() {
            return false;
        }
        if is_late(Wait::Head) || is_late(Wait::Body) {
            client.order(Order::TimeOut);
        } else if client.stage.get() != Stage::Parked
            && waited(Wait::Request).is_some_and(|idle| idle >= PARK_AFTER)
        {
            client.order(Order::Park);
        }
        true
    }
}

pub async fn run(mut inbox: UnboundedReceiver<WorkerMessage>, shared: Arc<Shared>) {
    let upstream = Rc::new(Upstream::new(shared.clone()));
    let mut served: Vec<Served> = Vec::new();
    let (mut sweep_at, mut cut_at) = (Instant::now(), None::<Instant>);
    loop {
        match tokio::time::timeout_at(sweep_at.min(cut_at.unwrap_or(sweep_at)).into(), inbox.recv()).await {
            Ok(Some(WorkerMessage::Client(socket, address, seat))) => {
                served.extend(Served::start(socket, address, seat, &upstream))
            }
            Ok(Some(WorkerMessage::Drain(at))) => {
                cut_at = Some(at.min(cut_at.unwrap_or(at)));
                served
                    .iter()
                    .filter_map(|one| one.client.upgrade())
                    .for_each(|client| client.order(Order::Finish));
            }
            Ok(None) => break,
            Err(_) => {}
        }
        let now = Instant::now();
        if now >= sweep_at {
            let clients = shared.client_count();
            served.retain(|one| one.sweep(now, |wait| shared.limits.patience(wait, clients)));
            upstream.close_idle(now);
            sweep_at = now + SWEEP_EVERY;
        }
        if cut_at.is_some_and(|at| now >= at || served.is_empty()) {
            break;
        }
    }
    let in_use = served.iter().filter_map(|one| one.client.upgrade()).filter(|client| client.is_in_use());
    shared.reporter.cut.fetch_add(in_use.count(), Relaxed);
}
