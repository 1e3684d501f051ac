//! Compiles the C programs into the object that the binary embeds.

use std::env;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

const FLAGS: &str = "-O2 -g -target bpfel -mcpu=v3 -Wall -Werror -fdebug-compilation-dir=.";

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let object = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("weir.o");
    // Debian keeps <asm/types.h> in a folder for the host's architecture, which the BPF target does not search.
    let asm_headers = format!("/usr/include/{}-linux-gnu", env::consts::ARCH);
    println!("cargo::rustc-env=WEIR_CLANG={clang}");
    println!("cargo::rustc-env=WEIR_CLANG_FLAGS={FLAGS}");

    let status = Command::new(&clang)
        .args(FLAGS.split(' '))
        .args(["-idirafter", &asm_headers, "-c", "bpf/weir.c", "-o"])
        .arg(object)
        .status();
    let cure = "Weir's eBPF programs need clang 14 or later and libbpf's headers. On Debian or Ubuntu: \
                apt-get install clang libbpf-dev. Set CLANG to use another compiler.";
    match status {
        Ok(status) if status.success() => return ExitCode::SUCCESS,
        Ok(_) => eprintln!("{clang} could not compile bpf/weir.c. {cure}"),
        Err(error) => eprintln!("cannot run {clang}: {error}. {cure}"),
    }
    ExitCode::FAILURE
}
