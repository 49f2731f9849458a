//! Answers trust-distributor's question of what a class trusts.

use std::sync::Arc;

use keyrail_messages::{
    listeners::Resolution,
    trust::{ClassTrust, WhichTrust},
};
use keyrail_runtime::clock;
use keyrail_volume::{Notice, ObjectName, Reason};

use crate::context::Context;

pub async fn which_trust(context: Arc<Context>, question: WhichTrust) -> Resolution<ClassTrust> {
    trust_of(&context, &question.class).into()
}

fn trust_of(context: &Context, name: &ObjectName) -> Result<ClassTrust, Notice> {
    // A replica that is cut off would undo, everywhere, what the others have said since.
    if !context.classes.is_current() {
        let cause = "the issuer's watch of SecretClasses is not current";
        return Err(Notice::new(Reason::KeyrailUnavailable, cause));
    }
    let entry = context.classes.entry(name.as_str()).ok_or_else(|| {
        let cause =
            format_args!("SecretClass {name} does not exist: create it, or correct the name");
        Notice::new(Reason::WaitingForClass, cause)
    })?;
    let class = entry.class.clone()?;
    let backend = class.ca().ok_or_else(|| {
        let cause = format_args!("SecretClass {name} has no CA of its own: name an autoTls class");
        Notice::new(Reason::InvalidClass, cause)
    })?;
    Ok(ClassTrust {
        bundle: backend.bundle(clock::now())?,
        namespaces: class.policy.namespaces.patterns(),
        selector: class.policy.namespaces.selector().cloned(),
    })
}
