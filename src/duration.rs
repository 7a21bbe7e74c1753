//! Durations as people write them, and as keys hold them.

use crate::clock::Millis;
use crate::error::Invalid;

const UNITS: [(u64, &str); 5] = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "m"), (1000, "s"), (1, "ms")];

pub fn parse(text: &str) -> Result<Millis, Invalid> {
    let lower = text.trim().to_lowercase();
    let units = || text.split(|c: char| !c.is_alphabetic());
    if units().any(|unit| unit == "M") && !lower.contains('h') {
        return Err(Invalid::new("\"M\" could mean minutes or months"));
    }
    if units().map(str::to_lowercase).any(|unit| unit.starts_with("mo") || unit.starts_with('y')) {
        return Err(Invalid::new("months and years vary in length, so give a number of days"));
    }
    // humantime joins the digits of "1 30m" into 130 minutes.
    let words: Vec<_> = lower.split_whitespace().collect();
    let digit = |c: char| c.is_ascii_digit();
    if words.windows(2).any(|pair| pair[0].ends_with(digit) && pair[1].starts_with(digit)) {
        return Err(Invalid::new("a number has no unit"));
    }
    let span = humantime::parse_duration(&lower.replace("millisecond", "ms").replace("mss", "ms")).map_err(
        |error| {
            Invalid::new(match error {
                humantime::DurationError::UnknownUnit { unit, .. } if unit.is_empty() => {
                    "a number has no unit"
                }
                humantime::DurationError::UnknownUnit { .. } => "the unit is not one of ms, s, m, h, d and w",
                _ => "it is not a number followed by a unit",
            })
        },
    )?;
    if span.subsec_nanos() % 1_000_000 != 0 {
        return Err(Invalid::new("it is not a whole number of milliseconds"));
    }
    Ok(span.as_millis().try_into().map_or(Millis::MAX, Millis))
}

/// The stored form: the largest unit that divides the span, so 90 s is `90s` and 120 s is `2m`.
pub fn label(Millis(span): Millis) -> String {
    let (size, unit) = UNITS.into_iter().find(|(size, _)| span.is_multiple_of(*size)).unwrap_or((1, "ms"));
    format!("{}{unit}", span / size)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::seeded;
    use proptest::prelude::*;

    #[test]
    fn reads_what_a_person_means() {
        for (text, span) in [
            ("1 hour", 3_600_000),
            ("1H", 3_600_000),
            (" 10s ", 10_000),
            ("1.5h", 5_400_000),
            ("1h30m", 5_400_000),
            ("1H30M", 5_400_000),
            ("1h 30min", 5_400_000),
            ("500ms", 500),
            ("500 Milliseconds", 500),
            ("15\u{a0}Minutes", 900_000),
            ("1 week", 604_800_000),
        ] {
            assert_eq!(parse(text), Ok(Millis(span)), "{text}");
        }
    }

    #[test]
    fn refuses_what_it_would_have_to_guess() {
        for text in
            ["1M", "1 M", "1 month", "1y", "60000", "1 minuet", "", "m", "-1m", "1 30m", "1,5h", "1500us"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn a_label_reads_back(span in 1..40_000_000_000u64) {
            prop_assert_eq!(parse(&label(Millis(span))), Ok(Millis(span)));
        }

        #[test]
        fn case_and_padding_change_nothing(text in "[0-9]{1,25}(\\.[0-9]{1,25})? ?(s|min|h|d|ms|x)") {
            prop_assert_eq!(parse(&format!(" {}\n", text.to_uppercase())), parse(&text));
        }
    }
}
