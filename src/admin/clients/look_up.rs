//! Names one client's counters under the limiters that activity has seen. Only parts need a scan.

use super::counter::{ClientCounter, Unread};
use super::{Clients, Filter};
use crate::activity::KnownLimiter;
use crate::key::Owner;
use crate::policy::{Policy, Tier};
use crate::selector::Selector;
use crate::store::call::{CallError, KeyPage, Operation};
use std::collections::HashMap;

/// A scan looks at a thousand keys a page.
const MOST_PAGES: usize = 5000;

impl Clients<'_> {
    /// A memory store finds no counter by a digest.
    pub(super) fn needs_text(&self, client: &Selector) -> bool {
        !self.link.is_remote && matches!(client, Selector::Digest(_))
    }

    /// The key as the app gives it, where that is known.
    pub(super) async fn text_of(&self, client: &Selector) -> Result<Option<Vec<u8>>, CallError> {
        match client {
            Selector::Key(text) => Ok(Some(text.clone())),
            _ if self.needs_text(client) => self.activity.key_of(&client.id()).await,
            _ => Ok(None),
        }
    }

    pub(super) async fn look_up(
        &self,
        client: &Selector,
        filter: &Filter,
    ) -> Result<(Vec<ClientCounter>, Vec<Unread>), CallError> {
        let (mut owners, mut unread, mut scans) = (Vec::new(), Vec::new(), HashMap::new());
        let text = self.text_of(client).await?;
        if text.is_none() && self.needs_text(client) {
            return Ok(Default::default());
        }
        for KnownLimiter { name, policy, ipv6_subnet, hash_keys, .. } in self.activity.known().await? {
            let stored =
                client.stored(ipv6_subnet, hash_keys).filter(|_| filter.has_limiter(&name.to_string()));
            let Some((stored, policy)) = stored.zip(Policy::from_label(&policy)) else { continue };
            let owner = |policy| Owner {
                client: stored.clone(),
                name: name.clone(),
                policy,
                part: None,
                legacy_label: None,
            };
            let (hidden, direct): (Vec<&Tier>, Vec<&Tier>) =
                policy.tiers.iter().partition(|tier| tier.per.is_some());
            if policy.lockout.is_some() || direct.iter().any(|tier| tier.name.is_none()) {
                owners.push(owner(policy.clone()));
            }
            let named = direct.into_iter().filter(|tier| tier.name.is_some());
            owners.extend(named.map(|tier| owner(Policy { tiers: vec![tier.clone()], lockout: None })));
            // A period may have a count of format 3 beside its account, under a label that only a scan finds.
            let has_period = policy.tiers.iter().any(|tier| tier.period.is_some());
            if (has_period || !hidden.is_empty()) && !scans.contains_key(&stored) {
                let found = self.scan(&stored).await?;
                scans.insert(stored.clone(), found.is_some());
                owners.extend(found.into_iter().flatten());
            }
            let missed =
                hidden.into_iter().filter(|tier| !scans[&stored] && filter.has_tier(tier.name.as_deref()));
            unread.extend(missed.map(|tier| Unread {
                limiter: name.to_string(),
                tier: tier.shown_name(),
                is_period: tier.period.is_some(),
            }));
        }
        Ok((owners.into_iter().map(|owner| ClientCounter::new(owner, text.clone())).collect(), unread))
    }

    /// The client's periods and parts. `None` if they cannot be looked for.
    async fn scan(&self, client: &str) -> Result<Option<Vec<Owner>>, CallError> {
        if !self.link.is_remote {
            return Ok(None);
        }
        let (mut owners, mut cursor) = (Vec::new(), 0);
        for _ in 0..MOST_PAGES {
            let page: KeyPage =
                match self.link.call(Operation::ScanClient { client: client.into(), cursor }).await {
                    Err(CallError { fault: Some(_), .. }) => break,
                    page => page?,
                };
            let found = page.keys.iter().filter_map(|key| Owner::of_key(key.as_bytes(), ""));
            owners.extend(found.filter(|owner| {
                owner.client == client && (owner.period().is_some() || owner.part.is_some())
            }));
            cursor = page.cursor;
            if cursor == 0 {
                return Ok(Some(owners));
            }
        }
        Ok(None)
    }
}
