//! The scripts that count, and those of admin calls.

use super::shape::Shape;
use crate::account::layout_in_lua;
use crate::algorithm::Algorithm;
use crate::command::Op;
use std::sync::{LazyLock, OnceLock};
use strum::VariantArray;

const MODULES: [(&str, &str); 15] = [
    ("changes", include_str!("changes.lua")),
    ("foreign", include_str!("../../algorithm/foreign.lua")),
    ("fixed_window", include_str!("../../algorithm/fixed_window.lua")),
    ("sliding_window", include_str!("../../algorithm/sliding_window.lua")),
    ("sliding_log", include_str!("../../algorithm/sliding_log.lua")),
    ("token_bucket", include_str!("../../algorithm/token_bucket.lua")),
    ("first_request_window", include_str!("../../algorithm/first_request_window.lua")),
    ("account", include_str!("../../account/stored.lua")),
    ("accounts", include_str!("accounts.lua")),
    ("usual_admission", include_str!("usual_admission.lua")),
    ("holds", include_str!("../../algorithm/holds.lua")),
    ("lockout", include_str!("../../algorithm/lockout.lua")),
    ("shares", include_str!("../../algorithm/shares.lua")),
    ("turns", include_str!("../../algorithm/turns.lua")),
    ("muldiv", include_str!("../../algorithm/muldiv.lua")),
];

pub const CLIENT: &str = include_str!("client.lua");
pub const ACTIVITY: &str = include_str!("activity.lua");

const GUARD: &str = include_str!("rules_guard.lua");

/// Redis has no `require`. This one runs a module when it is asked for, so a call pays only for what it uses.
fn require_function() -> String {
    let modules = MODULES.map(|(name, text)| format!("if name == '{name}' then\n{text}end\n")).concat();
    format!("{}local function require(name)\n{modules}end\n", layout_in_lua())
}

/// The script for a batch of checks of this shape.
pub fn for_shape(shape: Shape) -> &'static Script {
    static SCRIPTS: [OnceLock<Script>; Shape::COUNT] = [const { OnceLock::new() }; _];
    let source_of = |algorithm: Algorithm| {
        let is_its = |name: &str| name.replace('_', "").eq_ignore_ascii_case(&format!("{algorithm:?}"));
        MODULES.iter().find(|(name, _)| is_its(name)).expect("each algorithm has a module").1
    };
    SCRIPTS[shape.0].get_or_init(|| {
        // Each module stands where it is required, so that a call which needs none makes no function for it.
        let inline = |script: String, (name, text): &(&str, &str)| {
            script.replace(&format!("require('{name}')"), &format!("(function()\n{text}end)()"))
        };
        Script::new(&(GUARD.to_owned() + &MODULES.iter().fold(shape.script(source_of), inline)))
    })
}

pub static CLEAR: LazyLock<Script> =
    LazyLock::new(|| Script::new(&(require_function() + include_str!("clear.lua"))));

pub static GENERAL: LazyLock<Script> = LazyLock::new(|| {
    let ops = Op::VARIANTS[..=Op::Release as usize].iter();
    let ops: String =
        ops.map(|&op| format!("local {} = {}\n", format!("{op:?}").to_uppercase(), op as u8)).collect();
    Script::new(&format!("{GUARD}{ops}{}{}", require_function(), include_str!("batch.lua")))
});

const VERSION: &str = include_str!("rules_version.lua");

/// A process may send this twice a second, so it is kept short.
pub static RULES_VERSION: LazyLock<Script> = LazyLock::new(|| Script::new(VERSION));
pub static RULES: LazyLock<Script> =
    LazyLock::new(|| Script::new(&[VERSION, include_str!("rules.lua")].concat()));

/// Admin calls are rare, so each brings its script.
pub struct ScriptCall {
    /// With none, it is a `GET` of its key.
    pub source: Option<&'static str>,
    /// They share a hash tag. The first routes the call.
    pub keys: Vec<String>,
    pub arguments: Vec<Vec<u8>>,
}

pub struct Script {
    pub source: String,
    pub digest: String,
}

impl Script {
    /// Comments are left out, since every new connection sends the source.
    fn new(text: &str) -> Self {
        let source =
            text.lines().map(str::trim).filter(|line| !line.starts_with("--")).collect::<Vec<_>>().join("\n");
        Self { digest: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}
