//! The container images: one for each of our servers, and a few for the dev cluster.

pub mod artifact;
pub mod index;
pub mod layer;
mod oci;
mod servers;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::json;

use self::layer::Layer;
pub use self::oci::{Image, sha256};
pub use self::servers::servers;
use crate::command::Run;
use crate::files;
use crate::tools::{Tools, catalog};
use crate::workspace::{Profile, Workspace};

/// What the container runtime starts to hold a Pod's namespaces.
pub const SANDBOX: &str = "localhost/pause:dev";

pub const UNPRIVILEGED_USER: &str = "65532:65532";
pub const PATH: &str = "PATH=/usr/local/bin:/usr/bin:/bin";
pub const SASL_PLUGINS: &str = "/usr/lib/sasl2";

/// Writes release images for a user's own registry.
pub fn export(workspace: &Workspace) -> Result<()> {
    let tools = Tools::of(workspace);
    tools.provide(&[catalog::IMAGES])?;
    let binaries = workspace.build_only(Profile::Release, &workspace.servers())?;
    let version = env!("CARGO_PKG_VERSION");
    let mut pushes = Vec::new();
    for name in workspace.servers() {
        let reference = format!("keyrail/{name}:{version}");
        let image = server(&tools, &binaries.join(&name), &name, &reference)?;
        let path = workspace.target.join(format!("images/{name}.tar"));
        files::write(&path, image.archive()?)?;
        println!("{reference} {}", image.digest());
        pushes.push(format!(
            "  skopeo copy oci-archive:{} docker://REGISTRY/{reference}",
            path.display()
        ));
    }
    println!("\nPush them with:\n{}", pushes.join("\n"));
    println!(
        "For crane, unpack an archive and run `crane push DIRECTORY REGISTRY/keyrail/NAME:{version}`."
    );
    Ok(())
}

/// An image of just `program`, stripped, and the libraries it loads.
pub fn server(tools: &Tools, program: &Path, name: &str, reference: &str) -> Result<Image> {
    let mut layer = Layer::default();
    let entrypoint = add_stripped(tools, &mut layer, program, name)?;
    layer.add_resolver(tools)?;
    let mut variables = vec![PATH.to_owned()];
    if name == "keytab-maker" {
        variables.push(add_kerberos_clients(tools, &mut layer)?);
    }
    let config = json!({ "Entrypoint": [entrypoint], "User": UNPRIVILEGED_USER, "Env": variables });
    Ok(Image::new(reference, layer.to_tar()?, &config))
}

/// Stands in for NATS's official image.
pub fn nats(tools: &Tools, reference: &str) -> Result<Image> {
    server(tools, &tools.path("nats-server"), "nats-server", reference)
}

/// Returns the program's path in the image.
fn add_stripped(tools: &Tools, layer: &mut Layer, program: &Path, name: &str) -> Result<String> {
    let stripped = tools.dir.join(format!("stripped-{}", std::process::id()));
    tools
        .command("strip")
        .arg("-o")
        .arg(&stripped)
        .arg(program)
        .read()?;
    let path = format!("/usr/local/bin/{name}");
    let added = layer.add_program(tools, &stripped, &path);
    std::fs::remove_file(&stripped)?;
    added.map(|()| path)
}

/// Returns the variable that lets OpenLDAP's tools find their Kerberos plugin.
fn add_kerberos_clients(tools: &Tools, layer: &mut Layer) -> Result<String> {
    tools.provide(&[catalog::KERBEROS_CLIENTS])?;
    for tool in catalog::KERBEROS_CLIENTS {
        layer.add_program(
            tools,
            &tools.path(tool.name),
            &kerberos_client_path(tool.name),
        )?;
    }
    Ok(format!("SASL_PATH={SASL_PLUGINS}"))
}

/// Where keytab-maker's image has one of [`catalog::KERBEROS_CLIENTS`].
pub fn kerberos_client_path(name: &str) -> String {
    if name == catalog::SASL_PLUGIN {
        format!("{SASL_PLUGINS}/{name}")
    } else {
        format!("/usr/bin/{name}")
    }
}

fn busybox(tools: &Tools) -> Result<Layer> {
    let mut layer = Layer::default();
    layer.add_program(tools, &tools.path("busybox"), "/bin/busybox")?;
    let applets = Command::new(tools.path("busybox")).arg("--list").read()?;
    for applet in applets.lines().filter(|applet| *applet != "busybox") {
        layer.add_symlink(&format!("/bin/{applet}"), "busybox");
    }
    layer.add_scratch_dir("/tmp");
    layer.add_file("/etc/group", b"root:x:0:\n");
    Ok(layer)
}

/// For postgres-operator's Pods, which get PostgreSQL and Patroni by mounting the machine's `/usr`.
pub fn database(tools: &Tools) -> Result<Image> {
    let mut layer = busybox(tools)?;
    layer.add_file("/etc/passwd", b"postgres:x:101:103::/tmp:/bin/sh\n");
    layer.add_file("/database.sh", include_bytes!("image/database.sh"));
    layer.add_symlink("/lib", "usr/lib");
    layer.add_symlink("/lib64", "usr/lib64");
    let config = json!({ "Entrypoint": ["/bin/sh", "/database.sh"], "Env": [PATH] });
    Ok(Image::new(
        "localhost/database:dev",
        layer.to_tar()?,
        &config,
    ))
}

/// The sandbox image, and those that the demo and the tests run.
pub fn utilities(tools: &Tools) -> Result<Vec<Image>> {
    let mut layer = busybox(tools)?;
    layer.add_file("/etc/passwd", b"root:x:0:0:root:/:/bin/sh\n");
    let busybox = layer.to_tar()?;
    layer.add_program(tools, &tools.path("openssl"), "/usr/bin/openssl")?;

    let pause =
        json!({ "Entrypoint": ["/bin/sleep", i32::MAX.to_string()], "User": UNPRIVILEGED_USER });
    let shell = json!({ "Cmd": ["sh"], "Env": [PATH] });
    let openssl = json!({ "Cmd": ["sh"], "Env": [PATH, "OPENSSL_CONF=/dev/null"] });
    Ok(vec![
        Image::new(SANDBOX, busybox.clone(), &pause),
        Image::new("localhost/busybox:dev", busybox, &shell),
        Image::new("localhost/openssl:dev", layer.to_tar()?, &openssl),
    ])
}
