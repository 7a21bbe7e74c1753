//! The product's script on a real server, with the clock replaced.

use crate::clock::Millis;
use crate::store::redis::Job;
use crate::store::redis::script::{Reply, Verdict, Writer};
use crate::store::{Done, Op};
use redis::{Commands, Connection};
use std::cell::RefCell;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub struct Lua {
    server: Child,
    connection: RefCell<Connection>,
}

fn start_server() -> (Child, Connection) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |binary: &str| {
        let arguments = ["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()];
        Command::new(binary).args(arguments).current_dir(std::env::temp_dir()).stdout(Stdio::null()).spawn()
    };
    let mut server = match std::env::var("TEST_REDIS_SERVER") {
        Ok(binary) => start(&binary),
        Err(_) => start("redis-server").or_else(|_| start("valkey-server")),
    }
    .expect("these tests need redis-server or valkey-server, which `npm test` installs");
    let client = redis::Client::open(("127.0.0.1", port)).unwrap();
    for _ in 0..500 {
        match client.get_connection() {
            Ok(connection) => return (server, connection),
            Err(_) => std::thread::sleep(Duration::from_millis(20)),
        }
    }
    panic!("the server did not start: {:?}", server.kill().and(server.wait()));
}

impl Lua {
    pub fn start() -> Self {
        let (server, connection) = start_server();
        Self { server, connection: connection.into() }
    }

    pub fn clear(&self) {
        self.connection.borrow_mut().flushall::<()>().unwrap();
    }

    pub fn run(&self, op: &Op, times: usize, now: Millis) -> Vec<Done> {
        let jobs: Vec<_> = (0..times).map(|_| Job::new(op.clone(), b"unknown"[..].into(), 0)).collect();
        let mut written = bytes::BytesMut::new();
        Writer::default().write(&mut written, &jobs, "rl", now, &mut Default::default());
        let call: Vec<Vec<u8>> =
            redis::from_redis_value(redis::parse_redis_value(&written).unwrap()).unwrap();
        let script =
            redis::Script::new(&[include_str!("clock.lua"), str::from_utf8(&call[1]).unwrap()].concat());
        let (keys, arguments) = call[3..].split_at(str::from_utf8(&call[2]).unwrap().parse().unwrap());
        let reply =
            script.key(keys).arg(arguments).arg(now).invoke(&mut *self.connection.borrow_mut()).unwrap();
        let mut verdicts = Vec::new();
        Reply::new(reply).unwrap().read(&jobs, &mut verdicts).unwrap();
        let done = |verdict| match verdict {
            Verdict::Done(done) => done,
            Verdict::Stale => panic!("the bucket was stale"),
            Verdict::Failed(fault) => panic!("{fault}"),
        };
        verdicts.into_iter().map(done).collect()
    }

    /// When each key expires. It panics for one that never would.
    pub fn expiries(&self) -> Vec<Millis> {
        let mut connection = self.connection.borrow_mut();
        let keys: Vec<String> = connection.keys("rl:*").unwrap();
        let expiry =
            |key: &String| connection.hget::<_, _, Option<Millis>>("expiries", key).unwrap().expect(key);
        keys.iter().map(expiry).collect()
    }
}

impl Drop for Lua {
    fn drop(&mut self) {
        let _ = self.server.kill().and(self.server.wait());
    }
}
