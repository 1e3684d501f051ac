//! Finds the cluster as kubectl does, and makes a client for it.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use kube::client::ConfigExt;
use kube::config::Kubeconfig;
use kube::{Client, Config};
use tower::{BoxError, ServiceBuilder};

use crate::Problem;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Connection {
    /// Else the files in `KUBECONFIG`, else `~/.kube/config`, else the pod's service account.
    pub kubeconfig: Option<PathBuf>,
    /// Else the kubeconfig's current one.
    pub context: Option<String>,
}

impl Connection {
    pub(super) fn config(&self) -> Result<Config, Problem> {
        let files = self.files();
        if files.is_empty() {
            return Config::incluster().ok().filter(|_| self.context.is_none()).ok_or_else(|| {
                Problem::new("found no cluster: there is no kubeconfig, and no service account")
                    .help("give manifests with `-f PATH`, or a cluster with `--kubeconfig FILE`")
            });
        }
        let unusable = |file: &PathBuf, cause: String| {
            Problem::new(format!("cannot use the kubeconfig {}: {cause}", file.display()))
                .help("check it with `kubectl config view`")
        };
        let mut merged = Kubeconfig::default();
        for file in &files {
            // The lines after the first quote the file, which holds secrets.
            let first_line = |text: String| text.lines().next().unwrap_or_default().to_owned();
            merged = Kubeconfig::read_from(file)
                .and_then(|next| merged.merge(next))
                .map_err(|error| unusable(file, first_line(error.to_string())))?;
        }
        merged.current_context = self.context.clone().or(merged.current_context);
        let names = Vec::from_iter(merged.contexts.iter().map(|context| context.name.as_str()));
        let wanted = merged.current_context.as_deref().unwrap_or_default();
        if !names.contains(&wanted) {
            let problem = Problem::new(match wanted {
                "" => "the kubeconfig has no current context".into(),
                _ => format!("the kubeconfig has no context `{wanted}`"),
            });
            return Err(problem.help(match names[..] {
                [] => "give manifests with `-f PATH`, or another `--kubeconfig`".into(),
                _ => format!("give `--context` one of: {}", names.join(", ")),
            }));
        }
        Config::try_from(merged).map_err(|error| unusable(&files[0], error.to_string()))
    }

    /// Like kubectl, it passes over a missing file unless the flag names it.
    fn files(&self) -> Vec<PathBuf> {
        if let Some(file) = &self.kubeconfig {
            return vec![file.clone()];
        }
        let mut files = match std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()) {
            Some(list) => std::env::split_paths(&list).collect(),
            None => Vec::from_iter(std::env::home_dir().map(|home| home.join(".kube/config"))),
        };
        files.retain(|file| file.exists());
        files
    }
}

pub(super) fn client(config: &Config) -> Result<Client, Problem> {
    let client = match config.proxy_url {
        Some(_) => Client::try_from(config.clone()),
        None => direct_client(config),
    };
    client.map_err(|error| {
        Problem::new(format!("cannot make a client for {}: {}", config.cluster_url, cause(&error)))
            .help("check that kubectl works with the same kubeconfig")
    })
}

/// kube's own stack, with TCP keepalives. A quiet watch and a dead one look alike without them.
fn direct_client(config: &Config) -> Result<Client, kube::Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(4)));
    tcp.set_keepalive(Some(Duration::from_secs(5)));
    tcp.set_keepalive_interval(Some(Duration::from_secs(1)));
    tcp.set_tcp_user_timeout(Some(Duration::from_secs(9)));
    let http = hyper_util::client::legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

/// The innermost error. The layers around it only name themselves.
pub(super) fn cause(error: &(dyn Error + 'static)) -> String {
    let innermost = std::iter::successors(Some(error), |&error| error.source()).last();
    let text = innermost.unwrap_or(error).to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}
