//! Finds out whether a server can count.

use super::fault::Fault;
use super::link::{Link, within};
use super::script::{Known, Reply, Writer};
use super::settings::{Endpoint, Settings};
use crate::clock::{self, Micros, Millis};
use std::sync::Arc;
use std::time::Duration;

/// A link that works, with Redis's time and ours when we asked for it.
pub type Probed = Result<(Link, Millis, Micros), Fault>;

/// An empty batch shows that scripts run, and reads the clock. It must be as quick as a check has to be.
pub async fn run_empty_batch(link: &mut Link, settings: &Settings) -> Result<Millis, Fault> {
    Writer::default().write(link.buffer(), &[], "", 0, &mut Known::default());
    let reply =
        within(Duration::from_micros(settings.timeout), &link.endpoint.clone(), link.round_trip()).await?;
    Ok(Reply::new(reply).ok_or_else(|| link.strange_reply())?.now)
}

pub async fn probe(endpoint: Endpoint, settings: Arc<Settings>) -> Probed {
    let work = async {
        let mut link = Link::open(&endpoint, &settings).await?;
        let sent_at = clock::now();
        let time = run_empty_batch(&mut link, &settings).await?;
        Ok((link, time, sent_at))
    };
    within(settings.connect_timeout(), &endpoint, work).await
}
