//! The admin's word on a machine: that it may have a name, or that it must stay out.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::entries::{Action, Change, Enrolment, UnknownFields};
use crate::wire::Fingerprint;

/// A machine that may take the name. Its join uses this up.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NameApproval {
    #[schemars(with = "String")]
    pub fingerprint: Fingerprint,
    pub by: String,
    /// It lapses if the machine has not joined by then. An enrolled machine has no such limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Enrolment::is_empty")]
    pub enrolment: Enrolment,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// A machine that may not join, under any name or rule.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Exclusion {
    /// The rejection or the retirement. Its machine is a fingerprint, or else a machine's ID.
    pub change: Change,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// What a rejected machine was enrolled with, in case it is approved again.
    #[serde(skip_serializing_if = "Enrolment::is_empty")]
    pub enrolment: Enrolment,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

impl NameApproval {
    pub fn new(fingerprint: Fingerprint, by: &str, until: Option<Timestamp>, enrolment: Enrolment) -> Self {
        Self { fingerprint, by: by.to_owned(), until, enrolment, unknown: UnknownFields::new() }
    }

    pub fn holds(&self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now < until)
    }

    pub fn is_for(&self, machine: &str) -> bool {
        Fingerprint::of_machine(machine).as_ref() == Some(&self.fingerprint)
    }
}

impl Exclusion {
    pub fn holds(&self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now < until)
    }

    pub fn is_retirement(&self) -> bool {
        self.change.action == Action::Retire
    }
}

/// What approvals and exclusions call a machine: its fingerprint if it has one, and otherwise its ID.
pub fn key_of(machine: &str) -> String {
    Fingerprint::of_machine(machine).map_or_else(|| machine.to_owned(), |fingerprint| fingerprint.to_string())
}
