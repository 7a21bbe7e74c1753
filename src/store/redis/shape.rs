//! Makes the script for one shape of policy, from checks.lua and the algorithms' own files. Numbers stay arguments.
//!
//! A function costs a script more to make than to run, so the bodies of `open` and `close` are pasted in. That is why each returns
//! only in its last line.

use crate::algorithm::Algorithm;
use crate::policy::Policy;

/// Longer policies share batch.lua, so a server never has more than 155 of these scripts.
const MOST_TIERS: usize = 3;
const DIGITS: usize = Algorithm::ALL.len() + 1;

/// The algorithms of a policy's tiers, each as a digit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape(pub usize);

impl Shape {
    pub const COUNT: usize = DIGITS.pow(MOST_TIERS as u32);
    /// That of `{ window, max }`.
    pub const PLAIN: Self = Self(1);

    /// `None` for a policy with a lockout, a cap or a period.
    #[inline]
    pub fn of(policy: &Policy) -> Option<Self> {
        let digit = |algorithm| Some(Algorithm::ALL.iter().position(|each| *each == algorithm)? + 1);
        (policy.lockout.is_none() && policy.tiers.len() <= MOST_TIERS).then_some(())?;
        policy
            .tiers
            .iter()
            .try_rfold(0, |number, tier| Some(number * DIGITS + digit(tier.algorithm)?))
            .map(Self)
    }

    fn algorithms(self) -> impl Iterator<Item = Algorithm> {
        let numbers = std::iter::successors(Some(self.0), |number| Some(number / DIGITS));
        numbers.map_while(|number| Some(Algorithm::ALL[(number % DIGITS).checked_sub(1)?]))
    }

    /// `source_of` gives an algorithm's file.
    pub fn script(self, source_of: impl Fn(Algorithm) -> &'static str) -> String {
        let tiers: Vec<_> = self.algorithms().map(|algorithm| Pieces::of(source_of(algorithm))).collect();
        let template = include_str!("checks.lua").replace("TIERS", &tiers.len().to_string());
        let mut parts = template.split(" EACH_TIER\n");
        let start = parts.next().unwrap_or_default().to_owned();
        parts.fold(start, |script, part| {
            let (block, rest) = part.split_once(" END\n").expect("each block ends");
            script
                + &tiers.iter().zip(1..).map(|(tier, place)| tier.paste(block, place)).collect::<String>()
                + rest
        })
    }
}

/// An algorithm's file, cut up.
struct Pieces {
    /// All that comes before `open`.
    prepare: String,
    /// Each function's body, and what it returns.
    open: (&'static str, &'static str),
    close: (&'static str, &'static str),
    /// Its `open` takes the units at once, so a failure must give them back.
    charges_early: bool,
}

impl Pieces {
    fn of(source: &'static str) -> Self {
        let function = |name: &str| {
            let (_, from_arguments) = source.split_once(&format!("local function {name}("))?;
            from_arguments.split_once('\n')?.1.split_once("\n  end\n")?.0.rsplit_once("\n    return ")
        };
        let head = source.lines().take_while(|line| !line.contains("local function open("));
        Self {
            prepare: head
                .filter(|line| !line.starts_with("return"))
                .map(|line| format!("{line}\n"))
                .collect(),
            open: function("open").expect("it has `open`"),
            close: function("close").expect("it has `close`"),
            charges_early: source.contains("local function open(key, units)"),
        }
    }

    /// Fills in one block of checks.lua. A name that lasts from entry to entry gets the tier's place, as in `count_2`.
    fn paste(&self, block: &str, place: usize) -> String {
        let report = self.close.1.split(", ").map(|figure| format!("out[n + 1], n = {figure}, n + 1\n"));
        let report: String = report.collect();
        let pasted = replace_words(block, |word| match word {
            "TIER" => Some(place.to_string()),
            "PREPARE" => Some(self.prepare.clone()),
            "OPEN" => Some(self.open.0.into()),
            "USED" => Some(self.open.1.into()),
            "CLOSE" => Some(self.close.0.into()),
            "REPORT" => Some(report.clone()),
            "UNDO" => Some(if self.charges_early { self.close.0.into() } else { String::new() }),
            _ => None,
        });
        let declared = self.prepare.lines().filter_map(|line| line.trim().strip_prefix("local "));
        let names = declared.flat_map(|line| line.split(" = ").take(1)).flat_map(|names| names.split(", "));
        let names: Vec<_> = names.chain(["window", "cost", "max", "capacity"]).collect();
        replace_words(&pasted, |word| names.contains(&word).then(|| format!("{word}_{place}")))
    }
}

/// `math.max` is one word.
fn replace_words(text: &str, replacement: impl Fn(&str) -> Option<String>) -> String {
    let is_between = |c: char| !c.is_alphanumeric() && c != '_' && c != '.';
    let replace = |piece: &str| {
        let (word, after) = piece.split_at(piece.trim_end_matches(is_between).len());
        replacement(word).unwrap_or_else(|| word.into()) + after
    };
    text.split_inclusive(is_between).map(replace).collect()
}
