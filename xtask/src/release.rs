//! `cargo xtask release`: all that a user installs, written to one directory and pushed to a
//! registry. `docs/release.md` describes it.

mod chart;
mod images;
pub mod manifests;
pub mod nats;
mod plugin;
pub mod push;
pub mod registry;
mod sbom;
mod sysroot;
mod toolchain;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use self::nats::NatsImage;
use self::push::Pusher;
use self::registry::Registry;
use self::sysroot::Sysroot;
use self::toolchain::{Binaries, Toolchain};
use crate::architecture::Architecture;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, Workspace};
use crate::{files, image, package};

const CHECKSUMS: &str = "SHA256SUMS";

#[derive(clap::Args)]
pub struct Options {
    /// The registry that the chart and the manifests name, as HOST[:PORT][/PATH]. Put http://
    /// before one without TLS
    #[arg(long, default_value = "localhost", hide_default_value = true)]
    pub registry: Registry,
    /// Push the release and NATS to that registry
    #[arg(long, requires = "registry")]
    pub push: bool,
    /// Where to copy NATS from: a full image name, or a skopeo source such as oci-archive:FILE
    /// [default: the image that the manifests name]
    #[arg(long, value_name = "SOURCE", requires = "push")]
    pub nats_image: Option<NatsImage>,
    #[command(flatten)]
    pub build: Build,
    /// Added to the version after a hyphen, such as rc.1
    #[arg(long, value_name = "LABEL", value_parser = parse_pre_release)]
    pub pre_release: Option<String>,
    /// Where you will publish the plugin's archives, for the Krew manifest
    #[arg(long, value_name = "URL", value_parser = plugin::parse_download_url)]
    pub download_url: Option<String>,
}

#[derive(Clone, clap::Args)]
pub struct Build {
    /// The architectures to build for. Pods stay off the nodes of any other
    #[arg(long, value_enum, value_delimiter = ',', default_values_t = Architecture::ALL)]
    pub arch: Vec<Architecture>,
    /// Use debug builds, which are quicker to make
    #[arg(long)]
    pub debug: bool,
}

/// What the parts of a release agree on.
pub struct Release {
    pub dir: PathBuf,
    pub version: String,
    pub registry: Registry,
    pub architectures: BTreeSet<Architecture>,
    pub servers: Vec<String>,
    /// The tag of the registry's copy of NATS. Without a copy, Pods use the official image.
    pub nats_tag: Option<String>,
}

impl Release {
    pub fn repository(&self, name: &str) -> String {
        format!("{}/keyrail/{name}", self.registry)
    }

    pub fn image(&self, name: &str) -> String {
        format!("{}:{}", self.repository(name), self.version)
    }

    pub fn chart(&self) -> String {
        format!("oci://{}", self.repository("keyrail"))
    }

    pub fn plugin_archive(&self, architecture: Architecture) -> String {
        package::archive_name(&self.version, "linux", architecture.machine())
    }

    fn chart_archive(&self) -> PathBuf {
        self.dir.join(format!("keyrail-{}.tgz", self.version))
    }

    fn image_archive(&self, name: &str) -> PathBuf {
        self.dir.join(format!("images/{name}.tar"))
    }

    fn architecture_list(&self) -> String {
        let names: Vec<_> = self.architectures.iter().map(|it| it.name()).collect();
        format!("[{}]", names.join(", "))
    }
}

/// What the images of one architecture are made of.
struct Platform {
    binaries: Binaries,
    sysroot: Sysroot,
}

/// Replaces `dir` with a new release.
pub fn run(workspace: &Workspace, options: &Options, dir: &Path) -> Result<Release> {
    let tools = Tools::of(workspace);
    let scratch = workspace.scratch("release");
    let _lock = files::lock(&scratch)?;
    let mut release = Release {
        dir: dir.to_owned(),
        version: version(options.pre_release.as_deref()),
        registry: options.registry.clone(),
        architectures: options.build.arch.iter().copied().collect(),
        servers: workspace.servers(),
        nats_tag: None,
    };

    // The build takes long, so all that can fail without it comes first.
    let mut toolchains = Vec::new();
    for &architecture in &release.architectures {
        toolchains.push(Toolchain::provide(workspace, architecture)?);
    }
    tools.provide(&[catalog::RELEASE])?;
    files::reset_private_dir(&scratch)?;
    let pusher = options.push.then(|| Pusher::new(&tools, &options.registry));
    let pusher = pusher.transpose()?;
    if let Some(pusher) = &pusher {
        let source = match &options.nats_image {
            Some(source) => source.clone(),
            None => NatsImage::official(workspace)?,
        };
        let tag = source.tag().unwrap_or(&release.version).to_owned();
        pusher.mirror(&source, &format!("{}:{tag}", release.repository("nats")))?;
        release.nats_tag = Some(tag);
    }
    let mut sysroots = Vec::new();
    for &architecture in &release.architectures {
        sysroots.push(images::fetch_sysroot(&tools, architecture, &scratch)?);
    }
    files::remove_dir(dir)?;
    manifests::write(workspace, &tools, &release)?;
    chart::write(workspace, &tools, &release, &scratch)?;

    let profile = if options.build.debug {
        Profile::Debug
    } else {
        Profile::Release
    };
    let mut names = release.servers.clone();
    names.push(package::PLUGIN.to_owned());
    let mut platforms = Vec::new();
    for (toolchain, sysroot) in toolchains.iter().zip(sysroots) {
        let binaries = toolchain.build(profile, &names, &scratch)?;
        platforms.push(Platform { binaries, sysroot });
    }

    let license = files::read(&workspace.root.join("LICENSE"))?;
    let images = images::write(&release, &platforms, &license)?;
    plugin::write(
        &release,
        &platforms,
        &license,
        options.download_url.as_deref(),
    )?;
    sbom::write(workspace, &release, &images)?;
    write_checksums(&release)?;
    if let Some(pusher) = &pusher {
        pusher.push(&release, &scratch)?;
    }
    files::remove_dir(&scratch)?;

    for image in &images {
        println!("{} {}", release.image(&image.name), image.digest);
    }
    println!("\nThe release is in {}.", dir.display());
    if options.push {
        println!("Its chart is {}:{}.", release.chart(), release.version);
    } else {
        println!("Nothing was pushed. For that, add `--registry REGISTRY --push`.");
    }
    Ok(release)
}

fn version(pre_release: Option<&str>) -> String {
    let version = env!("CARGO_PKG_VERSION");
    match pre_release {
        Some(label) => format!("{version}-{label}"),
        None => version.to_owned(),
    }
}

/// Helm and Krew demand a semantic version, and a Kubernetes label holds 63 characters.
fn parse_pre_release(text: &str) -> Result<String> {
    let label = text.trim().trim_start_matches('-');
    let is_valid = |part: &str| {
        let is_number = part.chars().all(|c| c.is_ascii_digit());
        let is_padded = is_number && part.len() > 1 && part.starts_with('0');
        let is_plain = part.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        is_plain && !is_padded && !part.is_empty() && !part.ends_with('-')
    };
    ensure!(
        label.len() <= 40 && label.split('.').all(is_valid),
        "use up to 40 letters, digits, dots and hyphens, as in rc.1, and no number with a leading zero"
    );
    Ok(label.to_owned())
}

/// The names of the release's files, without those in its directories.
fn top_level_files(release: &Release) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in release.dir.read_dir()? {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            names.insert(entry.file_name().to_string_lossy().into_owned());
        }
    }
    Ok(names)
}

fn write_checksums(release: &Release) -> Result<()> {
    let mut names = top_level_files(release)?;
    names.extend(
        release
            .servers
            .iter()
            .map(|name| format!("images/{name}.tar")),
    );
    let mut lines = String::new();
    for name in names {
        let digest = image::sha256(&files::read(&release.dir.join(&name))?);
        lines.push_str(&format!("{digest}  {name}\n"));
    }
    files::write(&release.dir.join(CHECKSUMS), lines)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pre_release_is_fit_for_a_semantic_version_and_a_tag() {
        for (text, label) in [
            ("rc.1", Some("rc.1")),
            ("-rc.0", Some("rc.0")),
            ("0a1b2c", Some("0a1b2c")),
            ("rc.01", None),
            ("rc..1", None),
            ("rc+1", None),
            ("rc-", None),
            ("", None),
        ] {
            assert_eq!(parse_pre_release(text).ok().as_deref(), label, "{text}");
        }
    }
}
