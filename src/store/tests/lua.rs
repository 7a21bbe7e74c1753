//! The product's script on a real server, with the clock replaced.

use crate::clock::{Micros, Millis};
use crate::command::{Reply, Request};
use crate::store::redis::codec::Encoder;
use crate::store::redis::job::{Batch, Jobs, Status, Work};
use crate::store::redis::outcomes::counted;
use crate::store::redis::settings::Endpoint;
use redis::{Commands, Connection};
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub struct Lua {
    server: Child,
    connection: RefCell<Connection>,
    /// By their sources, since a digest for each call would take most of the tests' time.
    scripts: RefCell<BTreeMap<String, redis::Script>>,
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
        Self { server, connection: connection.into(), scripts: RefCell::default() }
    }

    pub fn clear(&self) {
        self.connection.borrow_mut().flushall::<()>().unwrap();
    }

    pub fn run(&self, request: &Request, times: usize, now: Millis) -> Vec<Reply> {
        let (mut jobs, mut encoder) = (Jobs::default(), Encoder::default());
        let ids =
            (0..times).map(|_| jobs.add(Work::Request(Box::new(request.clone())), Micros::ZERO)).collect();
        jobs.pending.iter_mut().for_each(|job| job.bucket_time = now);
        let batch = Batch { jobs: ids, repeats: vec![times as u8], ..Batch::default() };
        let (commands, decoder) = encoder.encode(&batch, &jobs, "rl");
        let call: Vec<Vec<u8>> =
            redis::from_redis_value(redis::parse_redis_value(&commands[0].get_packed_command()).unwrap())
                .unwrap();
        let (keys, arguments) = call[3..].split_at(str::from_utf8(&call[2]).unwrap().parse().unwrap());
        let reply = self.call(str::from_utf8(&call[1]).unwrap(), keys, arguments, now).unwrap();
        let response = decoder.decode(vec![reply], &Endpoint::parse("test").unwrap());
        assert!(response.server_fault.is_none() && response.key_fault.is_none(), "{response:?}");
        let done = |verdict| match verdict {
            Status::Done(reply) => Some(reply),
            Status::Counted(count, time) => Some(counted(count, time)),
            Status::OldStamp => None,
            other => panic!("{other:?}"),
        };
        response.statuses.into_iter().filter_map(done).collect()
    }

    pub fn call(
        &self,
        source: &str,
        keys: &[Vec<u8>],
        arguments: &[Vec<u8>],
        now: Millis,
    ) -> redis::RedisResult<redis::Value> {
        let mut scripts = self.scripts.borrow_mut();
        let script = scripts
            .entry(source.into())
            .or_insert_with(|| redis::Script::new(&[include_str!("clock.lua"), source].concat()));
        script.key(keys).arg(arguments).arg(now.0).invoke(&mut *self.connection.borrow_mut())
    }

    pub fn list_lengths(&self) -> Vec<usize> {
        let mut connection = self.connection.borrow_mut();
        let keys: Vec<String> = connection.keys("rl:*.sl").unwrap();
        keys.iter().map(|key| connection.llen(key).unwrap()).collect()
    }

    /// Each key, with when it expires. It panics for one that never would.
    pub fn expiries(&self) -> Vec<(String, u64)> {
        let mut connection = self.connection.borrow_mut();
        let keys: Vec<String> = connection.keys("rl:*").unwrap();
        let expiry = |key: String| {
            (key.clone(), connection.hget::<_, _, Option<u64>>("expiries", &key).unwrap().expect(&key))
        };
        keys.into_iter().map(expiry).collect()
    }
}

impl Drop for Lua {
    fn drop(&mut self) {
        let _ = self.server.kill().and(self.server.wait());
    }
}
