//! Asks the API server who may do what.

use std::fmt;

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SubjectAccessReview,
    SubjectAccessReviewSpec, SubjectAccessReviewStatus,
};
use kube::api::PostParams;
use kube::{Api, Client};

use super::client::{CallError, call};

/// Permission to do one thing.
pub struct Right {
    verb: &'static str,
    /// `RESOURCE[.GROUP][/SUBRESOURCE][@NAMESPACE][ NAME]`.
    target: String,
}

/// A user, and its groups.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub user: &'a str,
    pub groups: &'a [&'a str],
}

impl Right {
    pub fn new(verb: &'static str, target: &str) -> Self {
        Self { verb, target: target.to_owned() }
    }

    /// One right for each of the verbs, which are separated by spaces.
    pub fn each(verbs: &'static str, target: &str) -> Vec<Self> {
        verbs.split(' ').map(|verb| Self::new(verb, target)).collect()
    }

    /// Whether this process has the right.
    pub async fn is_ours(&self, client: &Client) -> Result<bool, CallError> {
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(self.attributes()), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        let reviews = Api::all(client.clone());
        let review = call("review our own access", reviews.create(&PostParams::default(), &review)).await?;
        Ok(review.status.is_some_and(|status| status.allowed))
    }

    /// Whether the subject has the right, and why.
    pub async fn review(&self, client: &Client, subject: Subject<'_>) -> Result<SubjectAccessReviewStatus, CallError> {
        let spec = SubjectAccessReviewSpec {
            user: Some(subject.user.to_owned()),
            groups: Some(subject.groups.iter().map(ToString::to_string).collect()),
            resource_attributes: Some(self.attributes()),
            ..Default::default()
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let reviews = Api::all(client.clone());
        let review = call("create a SubjectAccessReview", reviews.create(&PostParams::default(), &review)).await?;
        Ok(review.status.unwrap_or_default())
    }

    fn attributes(&self) -> ResourceAttributes {
        let mut resource = self.target.as_str();
        let [name, namespace, subresource, group] = [' ', '@', '/', '.'].map(|separator| {
            let (rest, part) = resource.split_once(separator)?;
            resource = rest;
            Some(part.to_owned())
        });
        ResourceAttributes {
            verb: Some(self.verb.to_owned()),
            resource: Some(resource.to_owned()),
            name,
            namespace,
            subresource,
            group,
            ..ResourceAttributes::default()
        }
    }
}

impl<'a> Subject<'a> {
    /// `user` is `system:node:` and the node's name.
    pub const fn node(user: &'a str) -> Self {
        Self { user, groups: &["system:nodes", "system:authenticated"] }
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.target)
    }
}
