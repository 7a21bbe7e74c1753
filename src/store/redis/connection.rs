//! One connection: our own socket, under redis-rs's framing and pipelining. It never sends anything twice.

use super::fault::{Fault, FaultKind};
use super::settings::{Endpoint, ServerAddress, Settings};
use crate::net::{self, Socket};
use futures_util::future::{BoxFuture, Fuse, FusedFuture, MaybeDone, join, maybe_done, try_join};
use futures_util::{FutureExt, TryFutureExt};
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, RedisConnectionInfo, RedisResult, ServerError, Value,
};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll, Waker};

/// More sends than a window can hold, so that redis-rs takes each at once and keeps their order.
const SEND_BUFFER: usize = 1 << 20;

type Replies = MaybeDone<BoxFuture<'static, RedisResult<Vec<Value>>>>;

pub struct Connection {
    pub endpoint: Endpoint,
    redis: MultiplexedConnection,
    /// Reads and writes the socket. We poll it ourselves, so the thread that has a batch can write it.
    io: Fuse<BoxFuture<'static, ()>>,
    /// With whether they are to the connection's own AUTH or SELECT, which no caller waits for.
    replies: VecDeque<(Replies, bool)>,
}

async fn open_socket(endpoint: &Endpoint, settings: &Settings) -> io::Result<Box<dyn Socket>> {
    let (host, port) = match &endpoint.address {
        ServerAddress::Tcp(host, port) => (host, *port),
        #[cfg(unix)]
        ServerAddress::Unix(path) => return Ok(Box::new(tokio::net::UnixStream::connect(path).await?)),
        #[cfg(not(unix))]
        ServerAddress::Unix(_) => return Err(io::ErrorKind::Unsupported.into()),
    };
    net::connect(host, port, endpoint.tls.then_some(&settings.tls), settings.timing.stagger.duration()).await
}

/// A server that wants a login may say so and hang up. redis-rs drops all replies to a pipeline that is cut short, so the
/// first command goes by itself, in the same write.
async fn request(mut redis: MultiplexedConnection, mut commands: Vec<Cmd>) -> RedisResult<Vec<Value>> {
    let first = commands.remove(0);
    if commands.is_empty() {
        return Ok(vec![redis.send_packed_command(&first).await?]);
    }
    let mut rest = redis::Pipeline::with_capacity(commands.len());
    commands.into_iter().for_each(|command| _ = rest.add_command(command));
    match join(redis.clone().send_packed_command(&first), redis.send_packed_commands(&rest, 0, rest.len()))
        .await
    {
        (Ok(Value::ServerError(error)), Err(_))
            if FaultKind::of_reply(&error.to_string()) == Some(FaultKind::Password) =>
        {
            Err(error.into())
        }
        (first, rest) => Ok(std::iter::once(first?).chain(rest?).collect()),
    }
}

impl Connection {
    /// The login is not waited for, so that the first command leaves with it.
    pub async fn open(endpoint: Endpoint, settings: &Settings) -> Result<Self, Fault> {
        let socket = open_socket(&endpoint, settings)
            .map_err(|error| Fault::of_socket(FaultKind::Unreachable, &endpoint, error));
        let password = async {
            let Some(passwords) = &endpoint.passwords else { return Ok(endpoint.password.clone()) };
            passwords.get().await.map(Some).map_err(|reason| Fault::no_password(&endpoint, reason))
        };
        let (socket, password) = try_join(socket, password).await?;
        // With these, redis-rs sends nothing of its own, and leaves deadlines to the dispatcher.
        let info = RedisConnectionInfo::default().set_skip_set_lib_name();
        let config =
            AsyncConnectionConfig::new().set_response_timeout(None).set_pipeline_buffer_size(SEND_BUFFER);
        let opened = MultiplexedConnection::new_with_config(&info, socket, config).await;
        let (redis, io) =
            opened.map_err(|error| Fault::of_socket(FaultKind::Unreachable, &endpoint, error))?;
        let mut connection = Self { endpoint, redis, io: io.boxed().fuse(), replies: VecDeque::new() };
        if connection.endpoint.username.is_some() || password.is_some() {
            connection.log_in(password.unwrap_or_default());
        }
        if connection.endpoint.database != 0 {
            connection.queue(vec![redis::cmd("SELECT").arg(connection.endpoint.database).take()], true);
        }
        Ok(connection)
    }

    pub fn log_in(&mut self, password: String) {
        self.queue(vec![redis::cmd("AUTH").arg(&self.endpoint.username).arg(&password).take()], true);
        self.endpoint.password = Some(password);
    }

    /// The next `poll_replies` writes them.
    pub fn send(&mut self, commands: Vec<Cmd>) {
        self.queue(commands, false);
    }

    fn queue(&mut self, commands: Vec<Cmd>, is_own: bool) {
        let replies = request(self.redis.clone(), commands);
        let mut replies = maybe_done(tokio::task::unconstrained(replies).boxed());
        let _ = replies.poll_unpin(&mut Context::from_waker(Waker::noop()));
        self.replies.push_back((replies, is_own));
    }

    /// The replies to the oldest `send`, or why the connection has ended.
    pub fn poll_replies(&mut self, cx: &mut Context) -> Poll<Result<Vec<Value>, Fault>> {
        // Only `io` completes a reply, so replies need no waker of their own.
        let take = |replies: &mut VecDeque<(Replies, bool)>| {
            let is_ready =
                replies.front_mut()?.0.poll_unpin(&mut Context::from_waker(Waker::noop())).is_ready();
            let (mut replies, is_own) = is_ready.then(|| replies.pop_front())??;
            Some(std::pin::Pin::new(&mut replies).take_output()?.map(|replies| (replies, is_own)))
        };
        let replies = take(&mut self.replies).or_else(|| {
            let _ = self.io.poll_unpin(cx);
            take(&mut self.replies)
        });
        let endpoint = &self.endpoint;
        Poll::Ready(match replies {
            None if self.io.is_terminated() => {
                Err(Fault::new(FaultKind::Dropped, endpoint, "closed by the server"))
            }
            None => return Poll::Pending,
            Some(Err(error)) if error.is_io_error() => {
                Err(Fault::of_socket(FaultKind::Dropped, endpoint, error))
            }
            Some(Err(error)) => Err(match ServerError::try_from(error) {
                Ok(error) => Fault::of_error(endpoint, &error),
                Err(_) => Fault::strange_reply(endpoint),
            }),
            Some(Ok((replies, is_own))) => match (is_own, &replies[..]) {
                (true, [Value::ServerError(error)]) => Err(Fault::of_error(endpoint, error)),
                (true, _) => return self.poll_replies(cx),
                (false, _) => Ok(replies),
            },
        })
    }

    pub async fn query<T: FromRedisValue>(&mut self, command: Cmd) -> Result<T, Fault> {
        let reply = self.query_all(vec![command]).await?.remove(0);
        redis::from_redis_value(reply).map_err(|_| Fault::strange_reply(&self.endpoint))
    }

    pub async fn try_all(&mut self, commands: Vec<Cmd>) -> Result<Vec<Value>, Fault> {
        if commands.is_empty() {
            return Ok(Vec::new());
        }
        self.send(commands);
        poll_fn(|cx| self.poll_replies(cx)).await
    }

    /// Any error among the replies is a fault.
    pub async fn query_all(&mut self, commands: Vec<Cmd>) -> Result<Vec<Value>, Fault> {
        let replies = self.try_all(commands).await?;
        match replies.iter().find(|reply| matches!(reply, Value::ServerError(_))) {
            Some(Value::ServerError(error)) => Err(Fault::of_error(&self.endpoint, error)),
            _ => Ok(replies),
        }
    }
}
