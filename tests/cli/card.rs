//! The model card of a conversion.

use std::fs;

use crate::support::{Model, Work};

const THEIRS: &str = "\u{feff}---\r\nbase_model: org/pretrained\r\nlicense: other # ours\r\nlicense_name: \"a <b> c\"\r\nlanguage: [en, no]\r\n---\r\n# Ours\r\n";

fn card(work: &Work, folder: &str) -> String {
    fs::read_to_string(work.path(&format!("{folder}/README.md"))).unwrap()
}

#[test]
fn a_card_has_the_base_model_the_licence_the_recipe_and_the_command() {
    let work = Work::with(&Model::of("mixtral"));
    work.write("source/README.md", THEIRS);
    work.write("source/LICENSE", "Terms");
    work.convert("source out --scheme fp8-block --ep 2 --keep '*.o_proj' --base-model org/tuned");
    let text = card(&work, "out");
    let expected = [
        "---\nbase_model: org/tuned\nbase_model_relation: quantized\nlicense: other\n",
        "applies: a &lt;b> c. See LICENSE.",
        "    vllm serve . --tensor-parallel-size 2 --enable-expert-parallel --enable-ep-weight-filter\n",
    ];
    assert!(
        expected.iter().all(|part| text.contains(part)) && !text.contains("pretrained") && !text.contains("false"),
        "{text}"
    );
    assert_eq!(fs::read_to_string(work.path("out/README.source.md")).unwrap(), THEIRS);

    work.write("recipe.toml", text.split_once("## Recipe").unwrap().1.split_once("## Licence").unwrap().0);
    assert_eq!(work.convert("source out --recipe recipe.toml")["outcome"], "up-to-date");

    work.run("repack out stacked --layout stacked").succeeds();
    assert!(card(&work, "stacked").starts_with(expected[0]));
    assert_eq!(fs::read_to_string(work.path("stacked/README.source.md")).unwrap(), THEIRS);
}

#[test]
fn a_licence_that_cannot_be_read_is_a_warning() {
    let work = Work::with(&Model::of("llama"));
    work.write("source/README.md", "---\nlicense: [mit\n---\n");
    assert!(work.convert("source out --scheme mxfp4")["warnings"][0].as_str().unwrap().contains("source/README.md"));
    assert!(card(&work, "out").contains("base_model: source\n") && card(&work, "out").contains("See the source"));
}
