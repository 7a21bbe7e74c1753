//! Accepts clients, and hands each to a worker.

use super::report::{FrontEvent, code_of};
use super::shared::{Shared, WorkerSeat};
use super::worker::WorkerMessage;
use futures_util::future::{Either, select};
use socket2::{Domain, Socket, Type};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::net::TcpListener;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

const BACKLOG: i32 = 4096;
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

async fn hand_over(
    listener: &TcpListener,
    workers: &[UnboundedSender<WorkerMessage>],
    shared: &Arc<Shared>,
) -> io::Result<()> {
    let (socket, peer) = listener.accept().await?;
    if let Some(seat) = WorkerSeat::take(shared) {
        // A socket that listens for both families gives an IPv4 client as "::ffff:203.0.113.7".
        let _ = workers[seat.worker].send(WorkerMessage::Client(
            socket.into_std()?,
            peer.ip().to_canonical(),
            seat,
        ));
    }
    Ok(())
}

/// Accepts until the first order to drain. Each such order goes on to the workers, once nobody new can connect.
pub async fn accept(
    listener: TcpListener,
    workers: Vec<UnboundedSender<WorkerMessage>>,
    mut drains: UnboundedReceiver<Duration>,
    shared: Arc<Shared>,
) {
    let accepting = async {
        loop {
            match hand_over(&listener, &workers, &shared).await {
                Err(error)
                    if !matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) =>
                {
                    shared.reporter.report(FrontEvent::NotAccepted { code: code_of(&error) });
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
        workers.iter().for_each(|worker| _ = worker.send(WorkerMessage::Drain(Instant::now() + limit)));
        order = drains.recv().await;
    }
}
