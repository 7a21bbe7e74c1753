//! A rule as it is stored: one line of text, which the stored-format page describes.

use crate::clock::Millis;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use std::sync::Arc;

/// A name as a JSON string, so it has no tab, newline or zero byte. Only JS decodes it.
pub type Author = Option<Arc<str>>;

/// The JSON of a line. A field from a later release may narrow a rule, so a rule that has one is passed over.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RuleTerms {
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limiter: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tier: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<u64>,
    /// It stays JSON, because a JS string may hold half of a surrogate pair, and a Rust string cannot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<Box<RawValue>>,
}

/// A line without its times, which come from the store's clock.
#[derive(Clone, Debug)]
pub struct Draft {
    pub slot: String,
    pub id: String,
    /// Zero for a rule with no end.
    pub length: Millis,
    pub json: String,
    pub author: Author,
}

impl Draft {
    pub fn new(terms: RuleTerms, length: Millis, author: Author) -> Self {
        let to_json = |terms: &RuleTerms| serde_json::to_string(terms).expect("it has only text and numbers");
        let json = to_json(&terms);
        let names = to_json(&RuleTerms { max: None, note: None, ..terms });
        let slot = const_hex::encode(&digest(&SHA256, names.as_bytes()).as_ref()[..8]);
        Self { slot, id: format!("{:012x}", fastrand::u64(..1 << 48)), length, json, author }
    }

    pub fn added_at(&self, now: Millis) -> RuleLine {
        let Self { slot, id, length, json, author } = self;
        let ends = if *length == Millis::ZERO { 0 } else { now.0 + length.0 };
        let line = RuleLine::parse(&format!("{slot}\t{id}\t{ends}\t{}\t{json}", now.0));
        line.expect("it has every field").by(author.clone())
    }
}

/// It keeps its text, so a rule of a later release can be listed, lifted and written back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuleLine {
    text: Arc<str>,
    /// `Millis::MAX` for a rule with no end.
    pub ends: Millis,
    pub added: Millis,
    /// It is no part of the text, since format 3 would pass over such a rule.
    pub author: Author,
}

impl RuleLine {
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.splitn(5, '\t').skip(2);
        let mut time = || fields.next()?.parse().ok().map(Millis);
        let (ends, added) = (time()?, time()?);
        let ends = if ends == Millis::ZERO { Millis::MAX } else { ends };
        fields.next().map(|_| Self { text: text.into(), ends, added, author: None })
    }

    pub fn by(self, author: Author) -> Self {
        Self { author, ..self }
    }

    fn field(&self, place: usize) -> &str {
        self.text.splitn(5, '\t').nth(place).unwrap_or_default()
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// Equal for rules of which one replaces the other.
    pub fn slot(&self) -> &str {
        self.field(0)
    }

    pub fn id(&self) -> &str {
        self.field(1)
    }

    pub fn json(&self) -> &str {
        self.field(4)
    }

    /// The key's digest or the range that it names. It is read from a rule of a later release too.
    pub fn client_id(&self) -> Option<String> {
        #[derive(Deserialize)]
        struct Named {
            #[serde(alias = "range")]
            key: String,
        }
        serde_json::from_str(self.json()).ok().map(|named: Named| named.key)
    }

    pub fn terms(&self) -> Option<RuleTerms> {
        serde_json::from_str(self.json()).ok()
    }
}
