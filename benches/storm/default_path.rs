//! Whole fleets with the choices that `init` makes for kubeadm on AWS, and on Kubernetes' own bootstrap.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::kubelet::{self, Repeats};
use crate::measure::{self, Row};
use crate::ours::{grant_rights, start_with_present_rights, storm_of};
use crate::support::aws::REGION;
use crate::support::fleet::Member;
use crate::support::storm::{AttemptError, Target};
use crate::support::*;
use crate::{Lab, peers};

/// The controller manager's rate limit sets the pace of the stock path, so more nodes would only take longer.
const STOCK_NODES: usize = 300;

/// The pause of the user data's loop, in seconds.
const DOWNLOAD_PAUSE: u64 = 5;

/// Each node's certificate, by its address.
type Certificates = RefCell<HashMap<String, String>>;

/// The default path and then a renewal of every node, first the stock way and then ours.
pub fn beside_the_stock_path(lab: &Lab) -> Vec<Row> {
    lab.world.cluster().allow_self_renewal("--group system:nodes");
    [stock(lab), ours(lab)].into_iter().flatten().collect()
}

fn stock(lab: &Lab) -> [Row; 2] {
    let (_manager, token) = peers::stock_cluster(lab, "");
    let (api, fleet, certificates) = (api_server(lab), &lab.fleet[..STOCK_NODES], Certificates::default());
    let joined = measure::storm("Token bootstrap, to a Node", fleet, usize::MAX, None, async |it, _| {
        let certificate = kubelet::request_certificate(api.connect(&it.instance.address).await?, it, token).await?;
        certificates.borrow_mut().insert(it.instance.address.clone(), certificate.clone());
        kubelet::register(&api, it, &certificate).await
    });
    measure::until_idle();
    let renew = async |it: &Member, _| renew(&api, it, &certificates).await;
    [joined, Row { is_detail: true, ..measure::storm("The stock binding, renewals", fleet, usize::MAX, None, renew) }]
}

fn ours(lab: &Lab) -> [Row; 2] {
    let _manager = peers::controller_manager(lab, "");
    let server = start(lab);
    let (api, target, certificates) =
        (api_server(lab), Target::new(&server.url, &lab.world.ca), Certificates::default());
    let (fleet, repeats) = (prove(lab, "certificate"), Repeats::default());
    let mut joined = storm_of(lab, &server, "node-authorizer, download to a Node", &fleet, async |it, tries| {
        let reply = download_and_join(&target, it, tries, &repeats).await?;
        let certificate = text(&reply["clientCertificate"]);
        certificates.borrow_mut().insert(it.instance.address.clone(), certificate.to_owned());
        repeats.until_done(1, async || kubelet::register(&api, it, certificate).await).await
    });
    repeats.add_to(&mut joined);
    measure::until_idle();
    let renewed =
        storm_of(lab, &server, "node-authorizer, renewals", &fleet, async |it, _| renew(&api, it, &certificates).await);
    [joined, Row { is_detail: true, ..renewed }]
}

/// From the download to a certificate, for machines that ask for a token.
pub fn by_token(lab: &Lab) -> Vec<Row> {
    let stock = peers::stock(lab, "", STOCK_NODES);
    let _manager = peers::controller_manager(lab, "");
    let server = start(lab);
    let (api, target) = (api_server(lab), Target::new(&server.url, &lab.world.ca));
    let (fleet, repeats) = (prove(lab, "token"), Repeats::default());
    let mut row = storm_of(lab, &server, "node-authorizer, download, token and CSR", &fleet, async |it, tries| {
        let reply = download_and_join(&target, it, tries, &repeats).await?;
        let file = async || {
            kubelet::request_certificate(api.connect(&it.instance.address).await?, it, text(&reply["token"])).await
        };
        repeats.until_done(2, file).await.map(Value::from)
    });
    repeats.add_to(&mut row);
    vec![Row { is_detail: true, ..stock }, row]
}

/// 1,000 machines download at 1 MB a second, while 2,000 others join.
pub fn slow_downloads(lab: &Lab) -> Row {
    let server = start(lab);
    let target = Target::new(&server.url, &lab.world.ca);
    let (mut fleet, repeats) = (prove(lab, "certificate"), Repeats::default());
    fleet.truncate(3000);
    fleet.iter_mut().step_by(3).for_each(|it| it.request = Value::Null);
    let mut row = storm_of(lab, &server, "node-authorizer, slow downloads beside joins", &fleet, async |it, _| {
        if !it.request.is_null() {
            return target.join(&it.instance.address, &it.request).await;
        }
        let download = async || kubelet::download(&target, &it.instance.address, Some(1e6)).await;
        repeats.until_done(DOWNLOAD_PAUSE, download).await.map(|()| Value::Null)
    });
    repeats.add_to(&mut row);
    Row { is_detail: true, ..row }
}

/// Starts a server with kubeadm's kind of CA, and waits until the API server calls its webhooks.
pub fn start(lab: &Lab) -> Server<'_> {
    let authorizers = json!({"aws": null, "aws-sts": {}});
    let config = with(&lab.world.config, json!({"authorizers": authorizers, "kubelet": null}));
    grant_rights(lab, &config);
    start_with_present_rights(lab, &config)
}

fn api_server(lab: &Lab) -> Target {
    Target::new(&lab.world.cluster().url, &lab.world.cluster().ca)
}

/// The fleet, with fresh proofs for `aws-sts`.
pub fn prove(lab: &Lab, credential: &str) -> Vec<Member> {
    let member = |Member { instance, request }: &Member| {
        let credentials = ["ASIAEXAMPLE".to_owned(), "secret".to_owned(), instance.id.clone()];
        let request = with(request, json!({"credential": credential}));
        let request = sts::prove(&request, &credentials, REGION, minutes_ago(0), "prod");
        Member { instance: instance.clone(), request }
    };
    lab.fleet.iter().map(member).collect()
}

async fn download_and_join(
    server: &Target,
    it: &Member,
    tries: usize,
    repeats: &Repeats,
) -> Result<Value, AttemptError> {
    let address = &it.instance.address;
    if tries == 0 {
        repeats.until_done(DOWNLOAD_PAUSE, async || kubelet::download(server, address, None).await).await?;
    }
    let mut connection = server.connect(address).await?;
    connection.post("/v1/info", "", &"").await?;
    connection.post("/v1/join", "", &it.request).await
}

async fn renew(api: &Target, it: &Member, certificates: &Certificates) -> Result<Value, AttemptError> {
    let certificate = certificates.borrow().get(&it.instance.address).cloned();
    let certificate = certificate.ok_or(AttemptError::Final("it never joined".to_owned()))?;
    kubelet::request_certificate(kubelet::connect(api, it, &certificate).await?, it, "").await.map(Value::from)
}
