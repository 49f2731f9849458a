//! `cargo xtask release-trial`: pushes a release to a registry on loopback, and installs it in each
//! of the ways that the manual offers, each time on an empty dev cluster.

mod emulation;
mod helm;
mod kustomize;
mod registry;
mod site;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::registry::LoopbackRegistry;
use self::site::Site;
use crate::cluster::Cluster;
use crate::release::nats::NatsImage;
use crate::release::{self, Build, Release};
use crate::state::State;
use crate::tools::{Tools, catalog};
use crate::workspace::Workspace;
use crate::{files, image};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    build: Build,
    /// Run only these [default: all]
    #[arg(long, value_enum, value_delimiter = ',')]
    only: Vec<Scenario>,
    /// Stop at the first failure, and leave its cluster running
    #[arg(long)]
    keep: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Scenario {
    Helm3,
    Helm4,
    InstallYaml,
    Overlay,
    Small,
    Emulation,
}

impl Scenario {
    fn name(self) -> String {
        let value = self.to_possible_value();
        value.map(|it| it.get_name().to_owned()).unwrap_or_default()
    }
}

struct Trial {
    /// The trial's own files and logs.
    state: State,
    release: Release,
    /// What Helm upgrades from. It has only this machine's architecture.
    candidate: Release,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let cluster = Cluster::of(workspace)?;
    cluster
        .check_possible()
        .context("cannot run the dev cluster here")?;
    ensure!(
        !cluster.is_running(),
        "the trial needs empty clusters: stop the running one with `cargo xtask down`"
    );
    let scenarios = select(options)?;
    let state = State {
        dir: workspace.scratch("release-trial"),
        tools: Tools::of(workspace),
    };
    let _lock = files::lock(&state.dir)?;
    files::reset_private_dir(&state.dir)?;
    provide_tools(&state.tools, &scenarios)?;

    let registry = LoopbackRegistry::start(&state)?;
    let trial = publish(workspace, state, &registry, &options.build)?;
    let mut report = Vec::new();
    let mut failed = Vec::new();
    for scenario in scenarios {
        let name = scenario.name();
        eprintln!("\nTrying {name}");
        let started = Instant::now();
        let outcome = Site::start(&cluster, &registry).and_then(|site| trial.run(scenario, &site));
        let verdict = if outcome.is_ok() { "passed" } else { "FAILED" };
        report.push(format!("{name}: {verdict} in {:.0?}", started.elapsed()));
        if options.keep {
            outcome.context("the cluster is left running; stop it with `cargo xtask down`")?;
        } else if let Err(error) = outcome {
            eprintln!("error: {error:#}");
            failed.push(name);
        }
        cluster.down()?;
    }
    println!("\n{}", report.join("\n"));
    ensure!(failed.is_empty(), "these failed: {}", failed.join(", "));
    Ok(())
}

fn select(options: &Options) -> Result<Vec<Scenario>> {
    let architectures = &options.build.arch;
    ensure!(
        architectures.iter().any(|it| it.is_native()),
        "the dev cluster's nodes need this machine's architecture: add it to --arch"
    );
    let mut scenarios = options.only.clone();
    if scenarios.is_empty() {
        scenarios = Scenario::value_variants().to_vec();
    }
    if architectures.iter().all(|it| it.is_native()) {
        ensure!(
            !options.only.contains(&Scenario::Emulation),
            "`emulation` needs the other architecture too: leave out --arch"
        );
        eprintln!("Left out: emulation, because --arch names only this machine's architecture");
        scenarios.retain(|scenario| *scenario != Scenario::Emulation);
    }
    Ok(scenarios)
}

fn provide_tools(tools: &Tools, scenarios: &[Scenario]) -> Result<()> {
    tools.provide(&[
        catalog::CONTROL_PLANE,
        catalog::NODES,
        catalog::IMAGES,
        catalog::REGISTRY,
    ])?;
    for scenario in scenarios {
        match scenario {
            Scenario::Helm3 => tools.apart(&scenario.name()).provide(&[catalog::HELM_3])?,
            Scenario::Helm4 => tools.apart(&scenario.name()).provide(&[catalog::HELM_4])?,
            Scenario::Emulation => tools.provide(&[catalog::EMULATORS])?,
            _ => {}
        }
    }
    Ok(())
}

fn publish(
    workspace: &Workspace,
    state: State,
    registry: &LoopbackRegistry,
    build: &Build,
) -> Result<Trial> {
    let nats = state.path("nats.tar");
    files::write(
        &nats,
        image::nats(&state.tools, "localhost/nats:dev")?.archive()?,
    )?;
    let mut options = release::Options {
        registry: format!("{}/mirror", registry.address()).parse()?,
        push: true,
        nats_image: Some(NatsImage::Local(format!("oci-archive:{}", nats.display()))),
        build: build.clone(),
        pre_release: None,
        download_url: None,
    };
    let release = release::run(workspace, &options, &state.path("release"))?;
    options.pre_release = Some("rc.1".to_owned());
    options.build.arch.retain(|it| it.is_native());
    let candidate = release::run(workspace, &options, &state.path("candidate"))?;
    Ok(Trial {
        state,
        release,
        candidate,
    })
}

impl Trial {
    fn run(&self, scenario: Scenario, site: &Site) -> Result<()> {
        match scenario {
            Scenario::Helm3 | Scenario::Helm4 => helm::life_cycle(self, site, &scenario.name()),
            Scenario::InstallYaml => kustomize::install_yaml(self, site),
            Scenario::Overlay => kustomize::other_namespace(self, site),
            Scenario::Small => kustomize::small(self, site),
            Scenario::Emulation => emulation::run(self, site),
        }
    }
}
