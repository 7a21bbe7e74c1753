use std::path::PathBuf;
use std::{env, fs};

/// The frameworks that give the system's root certificates on macOS.
const FRAMEWORKS: [&str; 2] = ["Security", "CoreFoundation"];

fn main() {
    napi_build::setup();
    if env::var("TARGET").unwrap().ends_with("-apple-darwin") {
        // The default is the file's path on the machine that built it.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-install_name,@rpath/cooper-rate-limit.node");
        if !cfg!(target_os = "macos") {
            stub_frameworks();
        }
    }
}

/// Lets the addon link with no Apple SDK. A stub says only where macOS keeps the framework. Its symbols are looked up
/// when the addon loads, as napi-build's `-undefined dynamic_lookup` allows.
fn stub_frameworks() {
    let stubs = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    for name in FRAMEWORKS {
        let stub = format!(
            "--- !tapi-tbd\n\
             tbd-version: 4\n\
             targets: [ x86_64-macos, arm64-macos ]\n\
             install-name: '/System/Library/Frameworks/{name}.framework/Versions/A/{name}'\n\
             ...\n"
        );
        let folder = stubs.join(format!("{name}.framework"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(format!("{name}.tbd")), stub).unwrap();
    }
    println!("cargo::rustc-link-search=framework={}", stubs.display());
}
