#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| _ = weir_fuzz::manifest(bytes));
