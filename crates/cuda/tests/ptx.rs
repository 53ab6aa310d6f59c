//! The embedded PTX is that of the kernels' source.

use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};

#[test]
fn the_ptx_is_not_stale() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("kernels");
    let mut sources = Vec::from_iter(fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()));
    sources.retain(|path| path.extension().is_some_and(|ending| ending == "cu" || ending == "cuh"));
    sources.sort();
    let digest = Sha256::digest(Vec::from_iter(sources.iter().flat_map(|path| fs::read(path).unwrap())));
    let ptx = fs::read_to_string(folder.join("all.ptx")).unwrap();
    assert!(ptx.lines().next().unwrap().ends_with(&hex::encode(digest)), "run crates/cuda/kernels/build.py");
    assert!(ptx.contains("\n.target sm_80\n"));
}
