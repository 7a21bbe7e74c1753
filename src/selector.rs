//! Which client a person or a program means. Rules, look-ups and resets all read a client here.

use crate::address::{Address, parse_range};
use crate::key::{Digest, Subject, digest_of, escape_key};
use ipnet::IpNet;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

const RANGE_FORM: &str = r#"Write one such as "203.0.113.7", "10.0.0.0/8" or "2001:db8::/32""#;

/// One client, or all the addresses of a range. In JSON it is the text that [`Selector::from_id`] reads.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Selector {
    /// A key's text, as WTF-8.
    Key(Vec<u8>),
    /// A key of which only the digest is known.
    Digest(Digest),
    /// The one client of all requests that have no address.
    Unknown,
    /// One address is a range too.
    Range(IpNet),
}

/// Why a text names no client, and what to write instead.
#[derive(Debug, PartialEq, Eq)]
pub struct BadClient {
    pub reason: &'static str,
    pub advice: String,
}

fn refuse<T>(reason: &'static str, advice: impl Into<String>) -> Result<T, BadClient> {
    Err(BadClient { reason, advice: advice.into() })
}

impl Selector {
    /// A string in the API. It is always a key, so one that was surely meant as something else is refused.
    pub fn from_key(key: &[u8]) -> Result<Self, BadClient> {
        let text = str::from_utf8(key).unwrap_or_default().trim();
        if key.is_empty() {
            refuse("it is empty", "Give a key, an address or a range")
        } else if text.contains(SLASHES) && resembles_address(text) {
            refuse("a string is a key, and never a range", format!("Write {{ ip: {text:?} }}"))
        } else if text.starts_with('#') && parse_digest(text).is_some() {
            refuse("a string is a key, and never an id", format!("Write {{ id: {text:?} }}"))
        } else {
            Ok(Self::Key(key.to_vec()))
        }
    }

    /// `{ ip }` in the API.
    pub fn from_ip(text: &str) -> Result<Self, BadClient> {
        match parse_range(text) {
            Some(range) => Ok(Self::Range(range.trunc())),
            None => refuse("it is not an address or a range", RANGE_FORM),
        }
    }

    /// `{ id }` in the API: a client as activity and `top` print it.
    pub fn from_id(text: &str) -> Result<Self, BadClient> {
        let text = text.trim();
        if let Some(digest) = parse_digest(text) {
            Ok(Self::Digest(digest))
        } else if let Some(escaped) = text.strip_prefix('=') {
            Ok(Self::Key(percent_decode_str(escaped).collect()))
        } else if text == "unknown" {
            Ok(Self::Unknown)
        } else if parse_range(text).is_some() || resembles_address(text) {
            Self::from_ip(text)
        } else {
            refuse("it is not an id", "Copy one from activity or top. For a key, give the text itself")
        }
    }

    /// One word on the command line or in the dashboard: an id, an address, a range, or else a key.
    pub fn from_word(text: &str) -> Result<Self, BadClient> {
        let text = text.trim();
        if text.starts_with(['#', '=']) || text == "unknown" || parse_range(text).is_some() {
            Self::from_id(text)
        } else if resembles_address(text) {
            refuse(
                "it is not an address or a range",
                format!("{RANGE_FORM}. If it is a key, put = before it"),
            )
        } else if parse_digest(text).is_some() {
            refuse("it could be an id or a key", "Put # before an id, in quotes, or = before a key")
        } else {
            Self::from_key(text.as_bytes())
        }
    }

    /// All that a word may mean in a search, which shows what it finds and so need not refuse a doubt. Unless it starts
    /// with `=`, it may be a key as it stands: a rule for an address meets a key that is that address, too.
    pub fn meanings(text: &str) -> Vec<Self> {
        let keys = [text, text.trim()].map(|key| Self::Key(key.into()));
        let keys = keys.into_iter().filter(|_| !text.trim().starts_with('='));
        Self::from_word(text)
            .into_iter()
            .chain(parse_digest(text.trim()).map(Self::Digest))
            .chain(keys)
            .collect()
    }

    /// The text that [`Selector::from_id`] reads back. It has a key's text, so it must not be stored.
    pub fn id(&self) -> String {
        match self {
            Self::Key(key) => format!("={}", escape_key(key)),
            Self::Digest(digest) => format!("#{}", const_hex::encode(digest)),
            Self::Unknown => "unknown".into(),
            Self::Range(range) if range.prefix_len() == range.max_prefix_len() => range.addr().to_string(),
            Self::Range(range) => range.to_string(),
        }
    }

    /// The same client as a rule stores it, with a key's digest in place of its text.
    pub fn hashed(&self) -> Self {
        match self {
            Self::Key(key) => Self::Digest(digest_of(key)),
            other => other.clone(),
        }
    }

    /// How it stands in the keys of a limiter with these options. `None` for a range that is not one client there.
    pub fn stored(&self, ipv6_subnet: u8, hash_keys: bool) -> Option<String> {
        let subject = match self {
            Self::Key(key) => Subject::Text(key),
            Self::Digest(_) | Self::Unknown => return Some(self.id()),
            Self::Range(range) => {
                let address = Address::of(Some(range.addr()), ipv6_subnet);
                let is_one = range.prefix_len() == range.max_prefix_len()
                    || matches!(address, Address::V6(network) if IpNet::V6(network) == *range);
                is_one.then_some(Subject::Address(address))?
            }
        };
        Some(String::from_utf8_lossy(&subject.client(hash_keys)).into_owned())
    }

    /// Whether it is this client of a key, whatever options the limiter has.
    pub fn is_stored_as(&self, client: &str) -> bool {
        let subnet =
            if let Address::V6(network) = Address::from_stored(client) { network.prefix_len() } else { 128 };
        self.stored(subnet, client.starts_with('#')).is_some_and(|stored| stored == client)
    }

    /// Whether some request is from both.
    pub fn overlaps(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Range(own), Self::Range(others)) => own.contains(others) || others.contains(own),
            _ => self.hashed() == other.hashed(),
        }
    }
}

impl TryFrom<String> for Selector {
    type Error = &'static str;

    fn try_from(id: String) -> Result<Self, Self::Error> {
        Self::from_id(&id).map_err(|bad| bad.reason)
    }
}

/// A shell takes the `#` for a comment, so people leave it off.
fn parse_digest(text: &str) -> Option<Digest> {
    let digits = text.strip_prefix('#').unwrap_or(text);
    const_hex::decode_to_array(digits).ok().filter(|_| digits.len() == 2 * size_of::<Digest>())
}

const SLASHES: [char; 3] = ['/', '\\', '／'];
const DOTS: [char; 3] = ['.', '。', '．'];
const COLONS: [char; 2] = [':', '：'];
/// These join the pieces of a key, and are no slip for anything in an address.
const KEY_MARKS: [char; 6] = ['_', '@', '|', '#', '=', '+'];

/// Whether the text has the numbers of an address or a range, whatever stands between them.
fn resembles_address(text: &str) -> bool {
    let text = text.to_lowercase();
    let text = text.trim_start_matches("http://").trim_start_matches("https://");
    let groups: Vec<&str> = text
        .split(|c: char| !c.is_alphanumeric() && c != '*')
        .filter(|group| !["", "to"].contains(group))
        .collect();
    let Some(first) = groups.first().filter(|_| !text.contains(KEY_MARKS)) else {
        return text.starts_with("::") && groups.is_empty();
    };
    // `x` and `*` are wildcards, and `o` and `l` are slips for 0 and 1.
    let is_decimal = |c: char| c.is_numeric() || "x*ol".contains(c);
    let all_are = |is_digit: &dyn Fn(char) -> bool| groups.iter().all(|group| group.chars().all(is_digit));
    let is_short = |group: &&str| group.chars().count() <= 3;
    let is_range = text.contains(SLASHES) || text.contains('*');
    let like_ipv4 = all_are(&is_decimal)
        && is_short(first)
        && first.contains(char::is_numeric)
        && (is_range
            || groups.len() >= 3 && text.contains(DOTS)
            || groups.len() == 4 && text.contains([',', ' ']) && groups.iter().all(is_short));
    let like_ipv6 = all_are(&|c| is_decimal(c) || c.is_ascii_hexdigit())
        && first.chars().count() <= 5
        && first.chars().all(|c| c.is_numeric() || c.is_ascii_hexdigit() || first.starts_with('2'))
        && text.matches(COLONS).count() >= if is_range { 1 } else { 2 };
    like_ipv4 || like_ipv6
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_address_or_range_is_refused_unless_it_is_marked_as_a_key() {
        for text in [
            "198.51,100.0/24",
            "198.51..100.0/24",
            "198.51.100.0\\24",
            "198.51.100.0 / 24",
            "198.51.100.0/33",
            "198.51.100.0/255.255.255.0",
            "198.51.100.0/24;",
            "'198.51.100.0/24'",
            "“198.51.100.0/24”",
            "\u{200b}198.51.100.7",
            "198.51.1OO.0/24",
            "198,51,100,7",
            "198 51 100 7",
            "198[.]51[.]100[.]7",
            "１９８．５１．１００．７",
            "198.51.100.1–198.51.100.9",
            "198.51.100.1 to 198.51.100.9",
            "198.51.100",
            "198.51.*",
            "198.51.x.x",
            "10/8",
            "http://198.51.100.7/",
            "2001:db8/32",
            "2001;db8::/32",
            "2001:db8::\\32",
            "2001:db8:*",
            "2001:db8:::1",
            ":::",
        ] {
            let refused = Selector::from_word(text).map_err(|bad| bad.reason);
            assert_eq!(refused, Err("it is not an address or a range"), "{text}");
            assert_eq!(Selector::from_word(&format!("={text}")), Ok(Selector::Key(text.into())));
        }
    }

    #[test]
    fn other_words_are_keys() {
        for text in ["42", "1.5", "acme/7", "user:42", "10.0.0.1:login", "10.0.0.1|7", "2027-01-31", "v1.2.3"]
        {
            assert_eq!(Selector::from_word(text), Ok(Selector::Key(text.into())));
        }
    }

    #[test]
    fn an_id_reads_back() {
        let key = Selector::Key(b" 10%41\xED\xA0\x80".into());
        let ranges = ["10.0.0.1", "2001:db8::1/32"].map(|text| Selector::from_ip(text).unwrap());
        for selector in [key.hashed(), key, Selector::Unknown].into_iter().chain(ranges) {
            assert_eq!(Selector::from_id(&selector.id()), Ok(selector));
        }
    }
}
