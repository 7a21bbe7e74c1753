//! Walks all keys, for the command line and `clear()`. Unlike an action it blocks, on connections of its own.
//!
//! A search only finds keys. The actions read and reset them.

use super::Filter;
use crate::key::Owner;
use crate::selector::Selector;
use crate::store::redis::fault::Fault;
pub use crate::store::redis::scan::Scanner;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Deserialize)]
pub struct Search {
    /// As a person typed it. With none, every client is found.
    client: Option<String>,
    #[serde(flatten)]
    filter: Filter,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    /// With no prefix, as the actions take them.
    keys: Vec<String>,
    has_periods: bool,
    /// The names that the filter could have chosen, for a message about a wrong one.
    limiters: BTreeSet<String>,
    tiers: BTreeSet<String>,
}

impl Search {
    /// Some more keys, perhaps none, perhaps seen before. `None` when every server is done.
    pub fn next_page(&self, scanner: &mut Scanner) -> Result<Option<Page>, Fault> {
        let Some(keys) = scanner.next_page()? else { return Ok(None) };
        let (mut page, meanings) = (Page::default(), self.client.as_deref().map(Selector::meanings));
        let is_meant = |owner: &Owner| {
            meanings.iter().flatten().any(|meaning| meaning.is_stored_as(&owner.client))
                || self.client.as_ref().is_none_or(|typed| typed.trim() == owner.shown_client())
        };
        for key in keys {
            let Some(owner) = Owner::of_key(key.as_bytes(), "") else { continue };
            let limiter = owner.name.to_string();
            if self.filter.has_limiter(&limiter) {
                page.tiers.extend(owner.tier_name().map(str::to_owned));
                if self.filter.has_tier(owner.tier_name()) && is_meant(&owner) {
                    page.has_periods |= owner.period().is_some();
                    page.keys.push(key);
                }
            }
            page.limiters.insert(limiter);
        }
        Ok(Some(page))
    }
}
