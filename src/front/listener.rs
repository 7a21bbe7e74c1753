//! Accepts clients, and hands each to a worker.

use super::worker::Message;
use super::{Event, Shared, code_of};
use futures_util::future::{Either, select};
use socket2::{Domain, Socket, Type};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::net::TcpListener;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

const BACKLOG: i32 = 4096;
/// A worker gets this many clients before the next gets any. Light traffic then wakes one thread, and shares its pool.
const CLIENTS_IN_A_ROW: usize = 8;
/// Past the limit, this many clients at once get a 503. The connections of any more are only closed.
const MOST_REFUSED: usize = 64;
/// An error such as too many open files comes again at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

fn open(address: SocketAddr) -> io::Result<std::net::TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // On Windows this option would let two programs listen on one port.
    socket.set_reuse_address(cfg!(unix))?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    Ok(socket.into())
}

/// With no `host` it listens on every interface, for IPv6 too where the machine has that.
pub fn bind(host: Option<&str>, port: u16) -> io::Result<std::net::TcpListener> {
    let Some(host) = host else {
        return open((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|error| match error.kind() {
            ErrorKind::AddrInUse => Err(error),
            _ => open((Ipv4Addr::UNSPECIFIED, port).into()),
        });
    };
    let found = (host, port).to_socket_addrs().ok().and_then(|mut found| found.next());
    open(found.ok_or(ErrorKind::NotFound)?)
}

/// One client in its worker's count, until it is dropped.
pub struct Seat {
    shared: Arc<Shared>,
    worker: usize,
    /// The front was full when this client came.
    pub is_refused: bool,
}

impl Seat {
    fn take(shared: &Arc<Shared>) -> Option<Self> {
        let (clients, connections) = (shared.client_count(), shared.limits.connections);
        // A client needs a socket to Cooper too.
        let is_refused = clients >= connections || shared.sockets_left() < 2;
        if is_refused {
            shared.reporter.report(Event::Full { connections: clients.min(connections) });
        }
        if clients >= connections + MOST_REFUSED
            || clients + shared.links.load(Relaxed) >= shared.limits.sockets.saturating_add(MOST_REFUSED)
        {
            return None;
        }
        let counts = shared.clients.iter().enumerate();
        let (worker, count) = counts.min_by_key(|(_, count)| count.load(Relaxed) / CLIENTS_IN_A_ROW)?;
        count.fetch_add(1, Relaxed);
        Some(Self { shared: shared.clone(), worker, is_refused })
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.shared.clients[self.worker].fetch_sub(1, Relaxed);
    }
}

async fn hand_over(
    listener: &TcpListener,
    workers: &[UnboundedSender<Message>],
    shared: &Arc<Shared>,
) -> io::Result<()> {
    let (socket, peer) = listener.accept().await?;
    if let Some(seat) = Seat::take(shared) {
        // A socket that listens for both families gives an IPv4 client as "::ffff:203.0.113.7".
        let _ =
            workers[seat.worker].send(Message::Client(socket.into_std()?, peer.ip().to_canonical(), seat));
    }
    Ok(())
}

/// Accepts until the first order to drain. Each such order goes on to the workers, once nobody new can connect.
pub async fn accept(
    listener: TcpListener,
    workers: Vec<UnboundedSender<Message>>,
    mut drains: UnboundedReceiver<Duration>,
    shared: Arc<Shared>,
) {
    let accepting = async {
        loop {
            match hand_over(&listener, &workers, &shared).await {
                Err(error)
                    if !matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) =>
                {
                    shared.reporter.report(Event::NotAccepted { code: code_of(&error) });
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
                _ => {}
            }
        }
    };
    let mut order = match select(pin!(drains.recv()), pin!(accepting)).await {
        Either::Left((order, _)) => order,
        Either::Right(((), _)) => None,
    };
    drop(listener);
    while let Some(limit) = order {
        workers.iter().for_each(|worker| _ = worker.send(Message::Drain(Instant::now() + limit)));
        order = drains.recv().await;
    }
}
