//! A TCP proxy on loopback that holds each reply back: `delay <Redis's port> <microseconds>`. It prints its own port.
//!
//! It is not JS because Node's timers are good only to a millisecond, which is the whole distance.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

/// Hands `take` each piece that arrives, until either side ends.
fn read_all(mut from: TcpStream, mut take: impl FnMut(&[u8]) -> bool) {
    let mut buffer = vec![0; 1 << 16];
    while matches!(from.read(&mut buffer), Ok(length @ 1..) if take(&buffer[..length])) {}
}

fn relay(mut client: TcpStream, port: u16, delay: Duration) -> io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (requests, replies) = (client.try_clone()?, server.try_clone()?);
    let (hold, held) = mpsc::channel();
    thread::spawn(move || {
        read_all(requests, |piece| server.write_all(piece).is_ok());
        server.shutdown(Shutdown::Both)
    });
    // Reading has its own thread, so that a piece's delay does not start behind another's.
    thread::spawn(move || {
        read_all(replies, |piece| hold.send((Instant::now() + delay, piece.to_vec())).is_ok())
    });
    for (due, piece) in held {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        client.write_all(&piece)?;
    }
    client.shutdown(Shutdown::Both)
}

fn main() -> io::Result<()> {
    let argument = |place| env::args().nth(place).and_then(|text| text.parse::<u16>().ok());
    let (port, micros) = argument(1).zip(argument(2)).expect("usage: delay <port> <microseconds>");
    let listener = TcpListener::bind("127.0.0.1:0")?;
    println!("{}", listener.local_addr()?.port());
    for client in listener.incoming() {
        let client = client?;
        thread::spawn(move || relay(client, port, Duration::from_micros(micros.into())));
    }
    Ok(())
}
