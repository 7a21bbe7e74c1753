//! Calendar periods: which one a time falls in, and the dates and zones that people write.

use crate::clock::Millis;
use crate::error::Invalid;
use jiff::civil::{Date, DateTime, Time, date};
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};
use jiff::{Timestamp, ToSpan, Zoned};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString};

const DAY: Millis = Millis(86_400_000);
/// Without an anchor, periods are counted from a Monday that began a year.
const DEFAULT_ORIGIN: DateTime = date(2001, 1, 1).at(0, 0, 0, 0);
/// Given bounds that start within this many milliseconds of an account's present period name that period.
pub const SAME_START_WITHIN: i64 = 3_600_000;
/// The years 1 and 9000, in epoch milliseconds. Between them no arithmetic on dates can overflow.
pub const EARLIEST: i64 = -62_135_596_800_000;
pub const LATEST: i64 = 221_845_392_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, Display, EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Period {
    Day,
    Week,
    Month,
    Year,
}

impl Period {
    /// Its longest length, leaving changes of the clocks aside.
    pub fn window(self) -> Millis {
        DAY * match self {
            Self::Day => 1,
            Self::Week => 7,
            Self::Month => 31,
            Self::Year => 366,
        }
    }

    /// How long a count outlives its period, which is past the end of the next.
    pub fn kept_for(self) -> Millis {
        self.window() + DAY
    }
}

/// When one period began, in epoch milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Anchor {
    #[default]
    None,
    Instant(i64),
    /// What the zone's clocks showed, counted as if they were UTC's.
    Local(i64),
    /// A billing system's own present period, which may span several of ours.
    Bounds {
        starts: i64,
        ends: i64,
    },
}

impl Anchor {
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        Ok(Self::parse_with_zone(text)?.0)
    }

    /// It also gives the zone that the text names in brackets, as in `2027-01-31T00:00+09:00[Asia/Tokyo]`.
    pub fn parse_with_zone(text: &str) -> Result<(Self, Option<String>), Invalid> {
        // Databases write an offset after a space, or "UTC" in its place.
        let text = &text.trim().replace(" UTC", "Z").replace(" +", "+").replace(" -", "-");
        let pieces = Pieces::parse(text).map_err(|_| why_no_date(text))?;
        let local = pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()));
        let in_offset = |offset: Offset| offset.to_timestamp(local).map(Timestamp::as_millisecond);
        let zone = pieces
            .to_time_zone()
            .map_err(|_| Invalid::new("no IANA time zone has the name in its brackets"))?;
        let anchor = match (&zone, pieces.to_numeric_offset()) {
            (None, Some(offset)) => in_offset(offset).map(Self::Instant),
            (None, None) => in_offset(Offset::UTC).map(Self::Local),
            (Some(_), _) => {
                let zoned: Zoned =
                    text.parse().map_err(|_| Invalid::new("its zone has another offset at that time"))?;
                Ok(Self::Instant(zoned.timestamp().as_millisecond()))
            }
        };
        match anchor.map_err(|_| why_no_date(text))? {
            Self::Instant(ms) | Self::Local(ms) if !(EARLIEST..LATEST).contains(&ms) => {
                Err(Invalid::new("it is not in the years 1 to 8999"))
            }
            anchor => Ok((anchor, zone.and_then(|zone| zone.iana_name().map(String::from)))),
        }
    }

    /// As an instant, for a calendar in that zone.
    pub fn instant(self, zone: Zone) -> Option<i64> {
        match self {
            Self::None => None,
            Self::Instant(ms) | Self::Bounds { starts: ms, .. } => Some(ms),
            Self::Local(ms) => Some(resolve(&zone.rules(), TimeZone::UTC.to_datetime(timestamp(ms)))),
        }
    }
}

fn why_no_date(text: &str) -> Invalid {
    let digits = || text.split(|c: char| !c.is_ascii_digit()).map(str::len);
    Invalid::new(if text.parse::<f64>().is_ok() {
        "a number may be seconds or milliseconds"
    } else if text.get(..10).is_some_and(|date| date.parse::<Date>().is_ok()) {
        "what follows the date is not an ISO time, with or without an offset"
    } else if digits().take(3).eq([4, 2, 2]) && text.get(4..5) == Some("-") {
        "there is no such date"
    } else if digits().take(2).all(|length| (1..=2).contains(&length)) {
        "a date that does not start with its year can be read in two ways"
    } else {
        "it is not an ISO date"
    })
}

/// A time zone's place among those that this process has used. There are about 600 in all, and 0 is UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Zone(pub usize);

static ZONES: Mutex<Vec<TimeZone>> = Mutex::new(Vec::new());

impl Zone {
    pub fn parse(name: &str) -> Result<Self, Invalid> {
        let name = name.split_whitespace().collect::<Vec<_>>().join("_").replace("_/_", "/");
        // IANA has these two, but as offsets, which is not what people mean by them.
        if ["EST", "MST"].iter().any(|short| name.eq_ignore_ascii_case(short)) {
            return Err(Invalid::new("that abbreviation does not follow summer time"));
        }
        let found = TimeZone::get(&name).ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
            Invalid::new(match name.contains(|c: char| c.is_ascii_digit()) {
                true => "an offset does not follow summer time",
                false => "no IANA time zone has that name",
            })
        })?;
        let mut zones = ZONES.lock();
        let known = zones.iter().position(|zone| zone.iana_name() == found.iana_name());
        Ok(Self(known.map_or_else(
            || {
                zones.push(found);
                zones.len()
            },
            |place| place + 1,
        )))
    }

    fn rules(self) -> TimeZone {
        self.0.checked_sub(1).and_then(|place| ZONES.lock().get(place).cloned()).unwrap_or(TimeZone::UTC)
    }
}

fn timestamp(ms: i64) -> Timestamp {
    Timestamp::from_millisecond(ms.clamp(EARLIEST, LATEST)).unwrap_or_default()
}

/// A time that the clocks skip moves forward by the gap. One that they show twice is the first.
fn resolve(zone: &TimeZone, local: DateTime) -> i64 {
    zone.to_timestamp(local).map_or(i64::MAX, Timestamp::as_millisecond)
}

/// One period of a calendar, in epoch milliseconds. On a test's clock it may start before 1970.
#[derive(Clone, Debug, Default)]
pub struct Span {
    /// The start of the period before it.
    pub before: i64,
    pub starts: i64,
    pub ends: i64,
    /// The end of the period after it.
    pub after: i64,
    /// It lies within a billing system's own bounds.
    pub is_given: bool,
    /// The local date and time of its start, as it stands in format 3's keys.
    pub label: String,
}

impl Span {
    /// Whether it cuts short an account's period that started then, as on an upgrade.
    #[inline]
    pub fn begins_after(&self, starts: i64) -> bool {
        self.is_given && self.starts > starts + SAME_START_WITHIN
    }
}

#[derive(Debug)]
pub struct Calendar {
    pub period: Period,
    pub anchor: Anchor,
    pub zone: Zone,
    is_labelled_in_utc: bool,
    /// The period that was last asked for. The I/O thread reads it too.
    last: Mutex<Span>,
}

impl PartialEq for Calendar {
    fn eq(&self, other: &Self) -> bool {
        (self.period, self.anchor, self.zone) == (other.period, other.anchor, other.zone)
            && self.is_labelled_in_utc == other.is_labelled_in_utc
    }
}

impl Eq for Calendar {}

impl Calendar {
    pub fn new(period: Period, anchor: Anchor, zone: Zone) -> Self {
        Self { period, anchor, zone, is_labelled_in_utc: false, last: Mutex::default() }
    }

    /// Format 3 counted in UTC where only the anchor's text named a zone. Each period then has the label of the one that it mostly covers.
    pub fn labelled_in_utc(self, is_labelled_in_utc: bool) -> Self {
        Self { is_labelled_in_utc, ..self }
    }

    /// For an operator, who knows an account's present period but not its anchor. Later periods are counted from its end.
    pub fn starting_with(period: Period, span: Span) -> Self {
        let anchor = Anchor::Instant(span.ends);
        Self { last: Mutex::new(span), ..Self::new(period, anchor, Zone::default()) }
    }

    /// Reads the period that `time` falls in.
    #[inline]
    pub fn at<R>(&self, time: i64, read: impl FnOnce(&Span) -> R) -> R {
        let mut last = self.last.lock();
        if !(last.starts..last.ends).contains(&time) {
            *last = self.find(time.min(LATEST));
            if self.is_labelled_in_utc {
                let middle = last.starts.midpoint(last.ends).min(LATEST);
                last.label = Self::new(self.period, self.anchor, Zone::default()).find(middle).label;
            }
        }
        read(&last)
    }

    fn find(&self, time: i64) -> Span {
        let Anchor::Bounds { starts, ends } = self.anchor else { return self.count_from(self.anchor, time) };
        if time >= ends {
            return self.count_from(Anchor::Instant(ends), time);
        }
        let mut span = self.count_from(Anchor::Instant(starts), time);
        if time < starts {
            return span;
        }
        // The bounds are cut into periods from their start. A rest of under half a period joins the one before.
        let is_short_rest = |from: i64, to: i64| 2 * (ends - from) < to - from;
        if span.starts > starts && is_short_rest(span.starts, span.ends) {
            span = self.count_from(Anchor::Instant(starts), span.starts - 1);
        }
        if is_short_rest(span.ends, span.after) {
            (span.ends, span.after) = (ends, self.count_from(Anchor::Instant(ends), ends).ends);
        }
        Span { is_given: true, ..span }
    }

    /// Each period is counted from the anchor, never from the one before: 31 January gives 28 February, then 31 March.
    fn count_from(&self, anchor: Anchor, time: i64) -> Span {
        let zone = self.zone.rules();
        let origin = match anchor {
            Anchor::None => DEFAULT_ORIGIN,
            Anchor::Instant(ms) | Anchor::Bounds { starts: ms, .. } => zone.to_datetime(timestamp(ms)),
            Anchor::Local(ms) => TimeZone::UTC.to_datetime(timestamp(ms)),
        };
        let local_start = |number: i64| {
            origin.saturating_add(match self.period {
                Period::Day => number.days(),
                Period::Week => number.weeks(),
                Period::Month => number.months(),
                Period::Year => number.years(),
            })
        };
        let start = |number: i64| match anchor {
            // It may be the second of two times that the clocks show alike.
            Anchor::Instant(ms) if number == 0 => ms,
            _ => resolve(&zone, local_start(number)),
        };
        let now = zone.to_datetime(timestamp(time));
        let (years, days) =
            (i64::from(now.year() - origin.year()), now.duration_since(origin).as_hours() / 24);
        let mut number = match self.period {
            Period::Day => days,
            Period::Week => days / 7,
            Period::Month => years * 12 + i64::from(now.month() - origin.month()),
            Period::Year => years,
        };
        let (mut starts, mut ends) = (start(number), start(number + 1));
        while starts > time {
            number -= 1;
            (starts, ends) = (start(number), starts);
        }
        while ends <= time {
            number += 1;
            (starts, ends) = (ends, start(number + 1));
        }
        let (before, after) = (start(number - 1), start(number + 2));
        Span { before, starts, ends, after, is_given: false, label: local_start(number).to_string() }
    }
}
