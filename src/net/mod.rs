//! Opens a socket to a server, with or without TLS. The Redis store and the front both use it.

pub mod tls;
mod verifier;

use futures_util::FutureExt;
use futures_util::future::{FusedFuture, join, select_ok};
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tls::Tls;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

/// Keeps an idle connection in the tables of NATs and load balancers, and finds a peer that has vanished.
const KEEPALIVE: Duration = Duration::from_secs(30);

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

/// Tries each address a little after the one before, so that a black hole delays the rest little (RFC 8305).
async fn connect_any(addresses: Vec<SocketAddr>, stagger: Duration) -> io::Result<TcpStream> {
    let mut attempts = Vec::new();
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    let mut addresses = addresses.into_iter().peekable();
    while let Some(address) = addresses.next().filter(|_| result.is_err()) {
        attempts.push(Box::pin(TcpStream::connect(address).fuse()));
        attempts.retain(|attempt| !attempt.is_terminated());
        let patience = if addresses.peek().is_some() { stagger } else { Duration::MAX };
        if let Ok(ended) = tokio::time::timeout(patience, select_ok(&mut attempts)).await {
            result = ended.map(|(socket, _)| socket);
        }
    }
    result
}

pub fn set_options(socket: &TcpStream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket2::SockRef::from(socket).set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE))
}

pub async fn connect(
    host: &str,
    port: u16,
    tls: Option<&Tls>,
    stagger: Duration,
) -> io::Result<Box<dyn Socket>> {
    let found = tokio::net::lookup_host((host, port)).await;
    let addresses = found.map_err(|error| io::Error::new(io::ErrorKind::NotFound, error))?.collect();
    // The roots are read while the first packet is on its way.
    let socket = join(connect_any(addresses, stagger), async { tls.map(Tls::config) }).await.0?;
    set_options(&socket)?;
    Ok(match tls {
        Some(tls) => Box::new(tls.connect(host, socket).await?),
        None => Box::new(socket),
    })
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use socket2::{Domain, Type};

    #[test]
    fn an_address_after_a_black_hole_or_a_refusal_is_reached() {
        // Linux drops the packets for a listener whose backlog is full.
        let full = socket2::Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        full.bind(&"127.0.0.1:0".parse::<SocketAddr>().unwrap().into()).and(full.listen(0)).unwrap();
        let black_hole = full.local_addr().unwrap().as_socket().unwrap();
        let _filler = std::net::TcpStream::connect(black_hole).unwrap();
        let listen = || std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (listener, closed) = (listen(), listen().local_addr().unwrap());
        let good = listener.local_addr().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        for addresses in [vec![black_hole, good], vec![closed, black_hole, closed, good], vec![good, closed]]
        {
            let socket = runtime.block_on(connect_any(addresses, Duration::from_millis(20))).unwrap();
            assert_eq!(socket.peer_addr().unwrap(), good);
        }
    }
}
