//! The latest accounts that this process has used, each with what it takes to make a request about it.

use super::known::KnownAccount;
use super::standing::Standing;
use crate::algorithm::period::Quota;
use crate::clock::Micros;
use crate::command::{Command, Limiter, Locking, Part, Request, Sender};
use crate::id::Id;
use crate::key::Client;
use crate::ledger::LedgerClient;
use hashbrown::HashMap;
use std::sync::Arc;

pub const MOST_ACCOUNTS: usize = 100_000;
/// How many accounts are looked at for one that may be forgotten.
const SEARCHED: usize = 64;

pub struct OpenAccount {
    pub id: Id,
    pub account: KnownAccount,
    /// Requests about it that the store has yet to answer, and jobs of it that are unconfirmed.
    pub users: u32,
    /// An update of it is queued or on its way.
    pub is_updating: bool,
    /// When the store last showed it, on this process's clock.
    pub confirmed_at: Micros,
    /// It was used since the search for one to forget last passed it.
    is_recent: bool,
    /// These two are set if the store has a ledger.
    pub standing: Option<Box<Standing>>,
    pub ledger_client: Option<Arc<LedgerClient>>,
    /// From the latest request.
    pub tier: usize,
    limiter: Arc<Limiter>,
    request_id: Id,
    client: Client,
    parts: Option<Box<[Option<Part>]>>,
    quotas: Option<Arc<Vec<Option<Quota>>>>,
}

impl OpenAccount {
    fn new(id: Id, account: KnownAccount, request: &Request, tier: usize) -> Self {
        Self {
            id,
            account,
            users: 0,
            is_updating: false,
            confirmed_at: Micros::ZERO,
            is_recent: true,
            standing: None,
            ledger_client: request.ledger_client.clone(),
            tier,
            limiter: request.limiter.clone(),
            request_id: request.id,
            client: request.client.clone(),
            parts: request.parts.clone(),
            quotas: request.quotas.clone(),
        }
    }

    /// A request of the engine's own.
    pub fn request(&self, command: impl FnOnce(usize) -> Command) -> Request {
        let command = command(self.limiter.scope.policy.tiers.len());
        Request {
            sender: Sender::Engine,
            locking: Locking::Never,
            client: self.client.clone(),
            parts: self.parts.clone(),
            quotas: self.quotas.clone(),
            ledger_client: self.ledger_client.clone(),
            ..Request::new(0, self.limiter.clone(), self.request_id, command)
        }
    }

    /// False once the store has let its last period expire.
    pub fn is_kept_at(&self, time: i64) -> bool {
        let kept_for =
            self.limiter.scope.policy.tiers[self.tier].period.map_or(0, |period| period.kept_for().0);
        self.account.birth() != 0 && time < self.account.ends() + kept_for as i64
    }

    fn may_be_forgotten(&self) -> bool {
        self.users == 0 && !self.is_updating && !self.account.needs_update()
    }
}

#[derive(Default)]
pub struct AccountTable {
    places: HashMap<Id, u32>,
    accounts: Vec<OpenAccount>,
    /// Where the search for one to forget goes on.
    hand: usize,
}

impl AccountTable {
    pub fn all(&self) -> &[OpenAccount] {
        &self.accounts
    }

    pub fn at(&mut self, place: usize) -> &mut OpenAccount {
        &mut self.accounts[place]
    }

    #[inline]
    pub fn get(&mut self, id: Id) -> Option<&mut OpenAccount> {
        self.accounts.get_mut(*self.places.get(&id)? as usize)
    }

    /// The account of the request's tier. `None` if it is new, and all that are here have something unconfirmed.
    #[inline]
    pub fn open(
        &mut self,
        request: &Request,
        tier: usize,
        new: impl FnOnce() -> KnownAccount,
    ) -> Option<&mut OpenAccount> {
        let id = request.id_in_tier(tier);
        let Some(&place) = self.places.get(&id) else {
            return self.insert(OpenAccount::new(id, new(), request, tier));
        };
        let known = &mut self.accounts[place as usize];
        known.is_recent = true;
        if request.sender != Sender::Engine && known.quotas != request.quotas {
            (known.tier, known.request_id, known.quotas) = (tier, request.id, request.quotas.clone());
            (known.limiter, known.parts) = (request.limiter.clone(), request.parts.clone());
        }
        Some(known)
    }

    #[cold]
    fn insert(&mut self, new: OpenAccount) -> Option<&mut OpenAccount> {
        let (id, mut place) = (new.id, self.accounts.len());
        if place < MOST_ACCOUNTS {
            self.accounts.push(new);
        } else {
            place = self.choose_one_to_forget()?;
            self.places.remove(&std::mem::replace(&mut self.accounts[place], new).id);
        }
        self.places.insert(id, place as u32);
        self.accounts.get_mut(place)
    }

    /// The clock algorithm: one that was used since the last pass gets another round.
    fn choose_one_to_forget(&mut self) -> Option<usize> {
        let mut recent = None;
        for _ in 0..SEARCHED {
            self.hand = (self.hand + 1) % self.accounts.len();
            let known = &mut self.accounts[self.hand];
            match (known.may_be_forgotten(), std::mem::take(&mut known.is_recent)) {
                (true, false) => return Some(self.hand),
                (true, true) => recent = recent.or(Some(self.hand)),
                (false, _) => {}
            }
        }
        recent
    }
}
