//! Plans and layouts on shapes that are drawn from a fixed seed.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::support::{Model, Work, assert_close, files_of, read_tensors};

/// Each scheme, with the multiple that it needs of a width. Odd FP8 matrices leave their scales unaligned.
const SCHEMES: [(&str, usize); 4] = [("fp8-block", 128), ("mxfp4", 32), ("fp8-channel", 6), ("bf16", 5)];

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 16,
        max_shrink_iters: 16,
        rng_seed: RngSeed::Fixed(8),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_plan_is_what_gets_written(
        (scheme, step) in select(&SCHEMES[..]),
        [hidden, heads, width] in [1..3usize, 1..4, 1..4],
        limit in 1000..200_000usize,
    ) {
        let source = Model::llama(hidden * step, [heads, 1, 128], width * step);
        let work = Work::with(&source);
        let command = format!("source out --scheme {scheme} --shard-size {limit}");
        let planned = work.convert(&format!("{command} --dry-run"));
        work.convert(&command);
        let shards = files_of(work.path("out")).into_keys().filter(|name| name.ends_with(".safetensors"));
        let sizes = Vec::from_iter(shards.map(|name| Vec::from_iter(read_tensors(work.path("out").join(name)).into_values().map(|tensor| tensor.data.len()))));
        prop_assert!(planned["shards"] == sizes.len() && planned["weight_bytes"] == sizes.concat().iter().sum::<usize>());
        // A weight and its scales stay together, whatever their size.
        prop_assert!(sizes.iter().all(|shard| shard.len() <= 2 || shard.iter().sum::<usize>() <= limit));
        assert_close(&source, &work.load("out"), 0.2);
        work.run("check out").succeeds();
    }

    #[test]
    fn any_ranks_go_to_any_others_and_back(
        (scheme, step) in select(&SCHEMES[..]),
        [experts, slices, steps] in [3..8usize, 1..4, 1..3],
        [first, second, redundant] in [2..4usize, 1..4, 0..4],
        layout in select(&["grouped", "grouped-sm100", "grouped-sm100-deepgemm"][..]),
    ) {
        let work = Work::with(&Model::moe(experts, slices * steps * step));
        let ordinary = work.converted(&format!("--scheme {scheme}"));
        let ranks = format!("--layout {layout} --ep {first} --tp {} --redundant {redundant}", first * slices);
        work.convert(&format!("source direct --scheme {scheme} {ranks}"));
        work.run(&format!("repack out first {ranks}")).succeeds();
        prop_assert_eq!(files_of(work.path("first/ranks")).len(), first * slices);
        prop_assert!(files_of(work.path("first/ranks")) == files_of(work.path("direct/ranks")));
        work.run(&format!("repack first second --layout grouped --ep {second} --tp {}", second * steps)).succeeds();
        work.run("repack second back --layout per-expert").succeeds();
        prop_assert!(work.load("back") == ordinary);
    }
}
