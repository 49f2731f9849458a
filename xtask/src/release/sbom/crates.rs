//! The crates that end up in the binaries, and which needs which.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use crate::architecture::Architecture;
use crate::command::Run;
use crate::workspace::{Workspace, cargo};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Crate {
    pub name: String,
    pub version: String,
    /// An SPDX expression, or empty.
    pub license: String,
    pub is_ours: bool,
}

#[derive(Default)]
pub struct Graph {
    pub dependencies: BTreeMap<Crate, BTreeSet<Crate>>,
}

impl Graph {
    /// Leaves out what only builds or tests: it is not in a binary.
    pub fn read(workspace: &Workspace, architectures: &BTreeSet<Architecture>) -> Result<Self> {
        let mut graph = Self::default();
        for architecture in architectures {
            let tree = cargo()
                .current_dir(&workspace.root)
                .args(["tree", "--workspace", "--edges=normal,no-proc-macro"])
                .args(["--prefix=depth", "--format=|{l}|{p}", "--color=never"])
                .args(["--target", &architecture.rust_target()])
                .read()?;
            graph.add(&tree)?;
        }
        Ok(graph)
    }

    pub fn ours(&self, name: &str) -> Result<&Crate> {
        let mut crates = self.dependencies.keys();
        let found = crates.find(|it| it.is_ours && it.name == name);
        found.with_context(|| format!("the workspace has no package {name}"))
    }

    /// `roots`, and all that they need.
    pub fn closure<'a>(&'a self, mut roots: Vec<&'a Crate>) -> BTreeSet<&'a Crate> {
        let mut found = BTreeSet::new();
        while let Some(next) = roots.pop() {
            if found.insert(next) {
                roots.extend(self.dependencies.get(next).into_iter().flatten());
            }
        }
        found
    }

    fn add(&mut self, tree: &str) -> Result<()> {
        let mut ancestors: Vec<Crate> = Vec::new();
        for line in tree.lines().filter(|line| !line.is_empty()) {
            let (depth, found) =
                parse(line).with_context(|| format!("cannot understand `cargo tree`: {line}"))?;
            ancestors.truncate(depth);
            if let Some(parent) = ancestors.last() {
                let siblings = self.dependencies.entry(parent.clone()).or_default();
                siblings.insert(found.clone());
            }
            self.dependencies.entry(found.clone()).or_default();
            ancestors.push(found);
        }
        Ok(())
    }
}

fn parse(line: &str) -> Option<(usize, Crate)> {
    let (depth, rest) = line.split_once('|')?;
    let (license, package) = rest.split_once('|')?;
    let mut words = package.split(' ');
    let found = Crate {
        name: words.next()?.to_owned(),
        version: words.next()?.strip_prefix('v')?.to_owned(),
        // Older crates write a choice with a slash.
        license: Vec::from_iter(license.split('/').map(str::trim)).join(" OR "),
        is_ours: words.next().is_some_and(|source| source.starts_with("(/")),
    };
    Some((depth.parse().ok()?, found))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_binary_has_the_crates_that_cargo_printed_under_another() {
        let tree = "0|MIT|e2e v0.1.0 (/my src/e2e)\n\
                    1|MIT/ISC|a v1.0.0\n\
                    2||b v2.0.0\n\
                    1|MIT|only-in-tests v1.0.0\n\
                    \n\
                    0|MIT|issuer v0.1.0 (/my src/issuer)\n\
                    1|MIT/ISC|a v1.0.0 (*)\n";
        let mut graph = Graph::default();
        graph.add(tree).unwrap();
        let crates = graph.closure(vec![graph.ours("issuer").unwrap()]);
        let found = Vec::from_iter(crates.iter().map(|it| (&*it.name, &*it.license)));
        assert_eq!(found, [("a", "MIT OR ISC"), ("b", ""), ("issuer", "MIT")]);
        assert!(graph.ours("a").is_err());
    }
}
