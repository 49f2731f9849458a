//! `KEYRAIL_REGENERATE=1 cargo test --workspace` rewrites `src/generated`.
#![cfg(test)]

use std::{env, fs, path::Path};

#[test]
fn the_bindings_match_the_proto_files() {
    let crate_dir = Path::new(env!("CARGO_MANIFEST_DIR"));
    let fresh = tempfile::tempdir().unwrap();
    let descriptors =
        protox::compile(["sds.proto", "workload.proto"], [crate_dir.join("proto")]).unwrap();
    let mut messages = tonic_prost_build::Config::new();
    messages.default_package_filename("workload");
    messages.skip_debug(["."]);
    tonic_prost_build::configure()
        .out_dir(fresh.path())
        .build_transport(false)
        .emit_rerun_if_changed(false)
        .compile_fds_with_config(descriptors, messages)
        .unwrap();
    for file in ["envoy.service.secret.v3.rs", "workload.rs"] {
        let generated = fs::read_to_string(fresh.path().join(file)).unwrap();
        let committed = crate_dir.join("src/generated").join(file);
        if env::var_os("KEYRAIL_REGENERATE").is_some() {
            fs::write(&committed, &generated).unwrap();
        }
        assert!(
            fs::read_to_string(committed).unwrap() == generated,
            "{file} is stale: run with KEYRAIL_REGENERATE=1"
        );
    }
}
