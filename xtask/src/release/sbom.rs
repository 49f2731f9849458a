//! The bill of materials, in CycloneDX 1.5: each image and the plugin, with the crates and the
//! Debian packages in it.

mod crates;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};

use self::crates::{Crate, Graph};
use super::Release;
use super::images::Summary;
use super::sysroot::{Package, Sysroot};
use crate::files;
use crate::package::PLUGIN;
use crate::workspace::Workspace;

const ROOT: &str = "keyrail";

pub fn write(workspace: &Workspace, release: &Release, images: &[Summary]) -> Result<()> {
    let graph = Graph::read(workspace, &release.architectures)?;
    let mut bom = Bom::default();
    let plugin = graph.ours(PLUGIN)?;
    let mut binaries = vec![plugin];
    let mut deliverables = BTreeSet::from([crate_reference(plugin)]);
    for image in images {
        let binary = graph.ours(&image.name)?;
        binaries.push(binary);
        let mut parts = BTreeSet::from([crate_reference(binary)]);
        for (sysroot, package) in &image.packages {
            parts.insert(bom.add_package(sysroot, package));
        }
        deliverables.insert(bom.add_image(release, image, parts));
    }
    for found in graph.closure(binaries.clone()) {
        bom.add_crate(&graph, found, binaries.contains(&found));
    }
    bom.dependencies.insert(ROOT.to_owned(), deliverables);

    let dependencies = bom.dependencies.iter();
    let dependencies = dependencies.map(|(part, needs)| json!({ "ref": part, "dependsOn": needs }));
    let product =
        json!({ "type": "application", "bom-ref": ROOT, "name": ROOT, "version": release.version });
    let document = json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": { "component": product },
        "components": Vec::from_iter(bom.components.values()),
        "dependencies": Vec::from_iter(dependencies),
    });
    let path = release
        .dir
        .join(format!("keyrail-{}.cdx.json", release.version));
    files::write(&path, format!("{document:#}\n"))
}

/// Both are keyed by `bom-ref`.
#[derive(Default)]
struct Bom {
    components: BTreeMap<String, Value>,
    dependencies: BTreeMap<String, BTreeSet<String>>,
}

impl Bom {
    fn add_image(&mut self, release: &Release, image: &Summary, parts: BTreeSet<String>) -> String {
        let repository = release.repository(&image.name);
        let purl = format!(
            "pkg:oci/{}@{}?repository_url={repository}&tag={}",
            image.name,
            escape(&image.digest),
            release.version
        );
        let component = json!({
            "type": "container", "name": repository, "version": release.version, "purl": purl,
        });
        self.dependencies.insert(purl.clone(), parts);
        self.add(purl, component)
    }

    fn add_package(&mut self, sysroot: &Sysroot, package: &Package) -> String {
        let purl = format!(
            "pkg:deb/{}/{}@{}?arch={}",
            sysroot.vendor,
            escape(&package.name),
            escape(&package.version),
            sysroot.architecture
        );
        let component = json!({
            "type": "library", "name": package.name, "version": package.version, "purl": purl,
        });
        self.add(purl, component)
    }

    fn add_crate(&mut self, graph: &Graph, found: &Crate, is_binary: bool) {
        let reference = crate_reference(found);
        let kind = if is_binary { "application" } else { "library" };
        let mut component = json!({ "type": kind, "name": found.name, "version": found.version });
        if !found.is_ours {
            component["purl"] = json!(reference);
        }
        if !found.license.is_empty() {
            component["licenses"] = json!([{ "expression": found.license }]);
        }
        let needs = graph.dependencies.get(found).into_iter().flatten();
        let needs = needs.map(crate_reference).collect();
        self.dependencies.insert(reference.clone(), needs);
        self.add(reference, component);
    }

    fn add(&mut self, reference: String, mut component: Value) -> String {
        component["bom-ref"] = json!(reference);
        self.components.insert(reference.clone(), component);
        reference
    }
}

/// Our own crates get no package URL, which would name a stranger's crate on crates.io.
fn crate_reference(found: &Crate) -> String {
    if found.is_ours {
        format!("{ROOT}/{}", found.name)
    } else {
        format!("pkg:cargo/{}@{}", found.name, escape(&found.version))
    }
}

/// For the characters of versions and digests that a package URL may not hold.
fn escape(text: &str) -> String {
    text.replace('+', "%2B").replace(':', "%3A")
}
