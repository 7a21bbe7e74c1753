//! One connection: opened, logged in and framed. It never sends anything by itself, least of all twice.
//!
//! redis-rs's own connections pass every command through a task and two channels. A link can be written
//! from whichever thread has a batch, which saves a lone check one hop between threads.

use super::fault::{Cause, Fault};
use super::settings::{Endpoint, Place, Settings};
use crate::clock::{self, STALL};
use futures_util::{SinkExt, StreamExt};
use redis::{Cmd, FromRedisValue, RedisResult, ServerError, Value, ValueCodec};
use rustls::pki_types::ServerName;
use std::io;
use std::task::{Context, Poll};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::codec::Framed;

/// Keeps an idle connection in the tables of NATs and load balancers.
const KEEPALIVE: Duration = Duration::from_secs(30);

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

pub struct Link {
    pub endpoint: Endpoint,
    frames: Framed<Box<dyn Socket>, ValueCodec>,
    /// TLS may hold bytes that have left the buffer and that the socket has not taken.
    unflushed: bool,
}

pub fn error_text(error: &ServerError) -> String {
    format!("{} {}", error.code(), error.details().unwrap_or_default())
}

/// Runs `work` for at most `limit`, or once more as long if the process stood still meanwhile.
pub async fn within<T>(
    limit: Duration,
    endpoint: &Endpoint,
    work: impl Future<Output = Result<T, Fault>>,
) -> Result<T, Fault> {
    let late = |_| Fault::new(Cause::Timeout, endpoint, format!("waited {} ms", limit.as_millis()));
    let (started, mut work) = (clock::now(), std::pin::pin!(work));
    match timeout(limit, &mut work).await {
        Err(_) if clock::now() > started + clock::micros(limit) + STALL => timeout(limit, work).await,
        ended => ended,
    }
    .map_err(late)?
}

async fn open_socket(endpoint: &Endpoint, settings: &Settings) -> io::Result<Box<dyn Socket>> {
    let (host, port) = match &endpoint.place {
        Place::Tcp(host, port) => (host, *port),
        #[cfg(unix)]
        Place::Unix(path) => return Ok(Box::new(tokio::net::UnixStream::connect(path).await?)),
        #[cfg(not(unix))]
        Place::Unix(_) => return Err(io::ErrorKind::Unsupported.into()),
    };
    let socket = TcpStream::connect((host.as_str(), port)).await?;
    socket.set_nodelay(true)?;
    socket2::SockRef::from(&socket).set_tcp_keepalive(&socket2::TcpKeepalive::new().with_time(KEEPALIVE))?;
    if !endpoint.tls {
        return Ok(Box::new(socket));
    }
    let config = settings.tls.config().map_err(|invalid| io::Error::other(invalid.0))?;
    let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
    Ok(Box::new(tokio_rustls::TlsConnector::from(config).connect(name, socket).await?))
}

impl Link {
    pub async fn open(endpoint: &Endpoint, settings: &Settings) -> Result<Self, Fault> {
        let socket = open_socket(endpoint, settings).await;
        let socket = socket.map_err(|error| Fault::of_socket(Cause::Unreachable, endpoint, error))?;
        let mut link = Self {
            endpoint: endpoint.clone(),
            frames: Framed::new(socket, ValueCodec::default()),
            unflushed: false,
        };
        if endpoint.username.is_some() || endpoint.password.is_some() {
            let password = endpoint.password.as_deref().unwrap_or_default();
            let login = link.query::<()>(redis::cmd("AUTH").arg(&endpoint.username).arg(password)).await;
            login.map_err(|fault| match fault.cause {
                Cause::Refused if fault.detail.contains("AUTH") => Fault { cause: Cause::Password, ..fault },
                _ => fault,
            })?;
        }
        if endpoint.database != 0 {
            link.query::<()>(redis::cmd("SELECT").arg(endpoint.database)).await?;
        }
        Ok(link)
    }

    pub async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T, Fault> {
        self.buffer().extend_from_slice(&command.get_packed_command());
        redis::from_redis_value(self.round_trip().await?).map_err(|_| self.strange_reply())
    }

    /// Sends what is in the buffer, and waits for one reply that is not an error.
    pub async fn round_trip(&mut self) -> Result<Value, Fault> {
        let sent = self.frames.flush().await;
        // A server that rejects our certificate says so after the handshake, so its word is read either way.
        let reply = self.frames.next().await;
        match self.received(reply)? {
            Value::ServerError(error) => Err(Fault::of_reply(&self.endpoint, &error_text(&error))),
            value => sent.map(|()| value).map_err(|error| self.broken(error)),
        }
    }

    pub fn buffer(&mut self) -> &mut bytes::BytesMut {
        self.frames.write_buffer_mut()
    }

    /// Writes what the socket takes now. `cx` is woken when it takes more.
    pub fn flush(&mut self, cx: &mut Context) -> Result<(), Fault> {
        if !self.unflushed && self.buffer().is_empty() {
            return Ok(());
        }
        let flushed = self.frames.poll_flush_unpin(cx);
        self.unflushed = flushed.is_pending();
        match flushed {
            Poll::Ready(Err(error)) => Err(self.broken(error)),
            _ => Ok(()),
        }
    }

    pub fn poll_reply(&mut self, cx: &mut Context) -> Poll<Result<Value, Fault>> {
        self.frames.poll_next_unpin(cx).map(|reply| self.received(reply))
    }

    fn received(&self, reply: Option<RedisResult<Value>>) -> Result<Value, Fault> {
        let reply =
            reply.ok_or_else(|| Fault::new(Cause::Dropped, &self.endpoint, "closed by the server"))?;
        reply.map_err(|error| if error.is_io_error() { self.broken(error) } else { self.strange_reply() })
    }

    fn broken(&self, error: redis::RedisError) -> Fault {
        Fault::of_socket(Cause::Dropped, &self.endpoint, error)
    }

    pub fn strange_reply(&self) -> Fault {
        Fault::new(Cause::Refused, &self.endpoint, "the reply is not one that Redis would give")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, BufWriter, duplex};

    /// Like TLS, the writer takes the whole buffer at once, and the socket behind it takes four bytes at a time.
    #[test]
    fn a_flush_goes_on_after_the_buffer_has_emptied() {
        let (near, mut far) = duplex(4);
        let frames = Framed::new(Box::new(BufWriter::new(near)) as Box<dyn Socket>, ValueCodec::default());
        let mut link = Link { endpoint: Endpoint::parse("cache").unwrap(), frames, unflushed: false };
        link.buffer().extend_from_slice(b"twelve bytes");
        let mut arrived = Vec::new();
        for _ in 0..3 {
            link.flush(&mut Context::from_waker(std::task::Waker::noop())).unwrap();
            far.read_buf(&mut arrived).now_or_never();
        }
        assert_eq!(arrived, b"twelve bytes");
    }
}
