//! Keeps probing each API server: for the layers that it has in force, for the names in its certificate, and for its CAs.

use std::time::Duration;

use anyhow::Result;
use futures::future::join_all;
use kube::{Client, Config};

use super::app::Live;
use super::process::Process;
use crate::controller::Reconciler;
use crate::enforcement::probe::{self, Subject};
use crate::kube::api_servers::{self, ApiServer, Handshake};
use crate::telemetry::metrics::METRICS;
use crate::telemetry::replica_status::{ApiServerStatus, Layer};

/// While a layer is missing, the pause starts at the first of these and grows to the second.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// `has_webhooks` says whether the config turns the admission webhooks on.
pub async fn keep_probing(
    client: &Client,
    connection: &Config,
    live: &Live,
    reconciler: &Reconciler,
    has_webhooks: bool,
) {
    let layers = || Layer::ALL.into_iter().filter(|layer| has_webhooks || *layer != Layer::AdmissionWebhooks);
    let mut pause = SHORTEST_PAUSE;
    let mut reloads = live.0.clone();
    loop {
        let app = live.get();
        let own = || vec![ApiServer { address: api_servers::address_of(connection), config: connection.clone() }];
        let servers = api_servers::list(client, connection).await.unwrap_or_else(|_| own());
        let learnt = join_all(servers.iter().map(|server| learn_names(&app.process, &server.config))).await;
        live.get().admission.judge.policy.reserve_api_server_names(&app.process.api_server_names.lock());
        let bundle = app.admission.issuer.bundle();
        let cas = learnt.iter().map(|it| it.as_ref().map(|handshake| handshake.ca_use(bundle)).unwrap_or_default());
        *app.process.api_server_cas.lock() = servers.iter().map(|it| it.address.clone()).zip(cas).collect();

        let _ = app.admission.ledger.first_contact().await;
        let subject = Subject::pick(reconciler.latest_revoked(), &app.admission.ledger);
        let found = join_all(servers.iter().map(|server| probe::api_server(server, &subject))).await;
        for layer in layers() {
            for (state, has) in [("enforced", Some(true)), ("off", Some(false)), ("unknown", None)] {
                METRICS.set_api_servers(layer.as_str(), state, found.iter().filter(|it| it.has(layer) == has).count());
            }
        }
        let is_whole = |it: &ApiServerStatus| {
            layers().all(|layer| layer == Layer::AuthorizationWebhook || it.has(layer) == Some(true))
        };
        let is_settled = found.iter().all(is_whole) && learnt.iter().all(Result::is_ok);
        let has_changed = std::mem::replace(&mut *app.process.api_servers.lock(), found.clone()) != found;
        drop(app);
        pause = if has_changed { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
        // A new config may have other CAs.
        let _ = tokio::time::timeout(if is_settled { LONGEST_PAUSE } else { pause }, reloads.changed()).await;
    }
}

pub async fn learn_names(process: &Process, connection: &Config) -> Result<Handshake> {
    let handshake = api_servers::handshake(connection).await?;
    process.api_server_names.lock().extend(handshake.names.iter().cloned());
    Ok(handshake)
}
