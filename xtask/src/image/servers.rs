//! Debian's PostgreSQL, nginx and haproxy in one image, for the tests of the manual's recipes.

use anyhow::{Context, Result};
use serde_json::json;

use super::{Image, PATH, busybox, layer::Layer};
use crate::tools::{Tools, catalog};

const USERS: &str =
    "root:x:0:0::/:/bin/sh\npostgres:x:999:999::/tmp:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n";

pub fn servers(tools: &Tools) -> Result<Image> {
    tools.provide(&[catalog::SERVERS])?;
    let mut layer = busybox(tools)?;
    layer.add_file("/etc/passwd", USERS.as_bytes());
    layer.add_file("/etc/group", b"root:x:0:\nnogroup:x:65534:\n");
    for name in ["haproxy", "nginx", "psql"] {
        layer.add_program(tools, &tools.path(name), &format!("/usr/bin/{name}"))?;
    }
    for dir in ["/run", "/var/lib/nginx", "/var/log/nginx"] {
        layer.add_scratch_dir(dir);
    }
    let programs = add_postgres(tools, &mut layer)?;
    let config = json!({ "Env": [format!("{PATH}:{programs}")] });
    Ok(Image::new(
        "localhost/servers:dev",
        layer.to_tar()?,
        &config,
    ))
}

/// Returns the directory of its programs.
fn add_postgres(tools: &Tools, layer: &mut Layer) -> Result<String> {
    let program = tools.path("postgres").canonicalize()?;
    let (usr, version) = program
        .to_str()
        .and_then(|path| {
            path.strip_suffix("/bin/postgres")?
                .rsplit_once("/lib/postgresql/")
        })
        .with_context(|| format!("{} is not where Debian puts it", program.display()))?;
    for file in [
        "bin/postgres",
        "bin/initdb",
        "lib/plpgsql.so",
        "lib/dict_snowball.so",
    ] {
        let path = format!("lib/postgresql/{version}/{file}");
        layer.add_program(
            tools,
            format!("{usr}/{path}").as_ref(),
            &format!("/usr/{path}"),
        )?;
    }
    let data = format!("share/postgresql/{version}");
    layer.add_tree(format!("{usr}/{data}").as_ref(), &format!("/usr/{data}"))?;
    layer.add_scratch_dir("/usr/share/zoneinfo");
    Ok(format!("/usr/lib/postgresql/{version}/bin"))
}
