//! The two scripts, each bundled with the files that it requires.

use std::sync::LazyLock;

const MODULES: [(&str, &str); 8] = [
    ("protocol", include_str!("protocol.lua")),
    ("foreign", include_str!("../../algorithm/foreign.lua")),
    ("fixed_window", include_str!("../../algorithm/fixed_window.lua")),
    ("sliding_window", include_str!("../../algorithm/sliding_window.lua")),
    ("sliding_log", include_str!("../../algorithm/sliding_log.lua")),
    ("token_bucket", include_str!("../../algorithm/token_bucket.lua")),
    ("lockout", include_str!("../../algorithm/lockout.lua")),
    ("muldiv", include_str!("../../algorithm/muldiv.lua")),
];

pub static PLAIN: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("plain.lua"), &MODULES[..2]));
pub static GENERAL: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("batch.lua"), &MODULES));

pub struct Script {
    pub source: String,
    pub digest: String,
}

impl Script {
    /// Redis has no `require`. This one runs a module when it is asked for, so a call pays only for what it uses.
    fn new(main: &str, modules: &[(&str, &str)]) -> Self {
        let modules: String =
            modules.iter().map(|(name, text)| format!("if name == '{name}' then\n{text}end\n")).collect();
        // Comments are left out, since every new connection sends the source.
        let source = format!("local function require(name)\n{modules}end\n{main}");
        let code = source.lines().map(str::trim).filter(|line| !line.starts_with("--"));
        let source = code.collect::<Vec<_>>().join("\n");
        Self { digest: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}
