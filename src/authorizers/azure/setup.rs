//! What `init` needs to know about `azure`.

use crate::authorizers::setup::{Additions, Choices, Setup};

pub const SETUP: Setup = Setup { usual_for: Some("azure"), additions, ..Setup::PLAIN };

/// The server must be allowed to read each of the rule's groups.
fn additions(Choices { rule, .. }: &Choices<'_>) -> Additions {
    let commands = rule.all("subscription").iter().flat_map(|subscription| {
        rule.all("resourceGroup").iter().map(move |group| {
            format!(
                "az role assignment create --role Reader --assignee \"${{CONTROL_PLANE_IDENTITY:?}}\" \
                 --scope /subscriptions/{subscription}/resourceGroups/{group}"
            )
        })
    });
    let note = "CONTROL_PLANE_IDENTITY is the principal ID of the control-plane VMs' managed identity.";
    Additions { commands: commands.collect(), note: Some(note.to_owned()), ..Additions::default() }
}
