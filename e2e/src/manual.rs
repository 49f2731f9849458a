//! The manifests in the manual.

use std::fs;

use serde_json::Value;

/// Each YAML document of a page, by its path from the repository's root.
pub fn examples(page: &str) -> Vec<Value> {
    let page = fs::read_to_string(format!("../{page}")).unwrap();
    let blocks = page
        .split("```yaml\n")
        .skip(1)
        .map(|rest| rest.split("```").next().unwrap());
    let documents = blocks.flat_map(|block| block.split("\n---\n"));
    documents
        .map(|text| serde_saphyr::from_str(text).unwrap())
        .collect()
}
