//! Pods, and the part of them that a workload's template also has.

use weir_model::{ContainerPort, HostBinding, Pod, Uid};

use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, Known, known};
use crate::decode::meta::{Meta, OBJECT};
use crate::decode::redirect;

/// On the mirror of a static pod: the uid by which the kubelet and the runtime know it.
const MIRROR: &str = "kubernetes.io/config.mirror";

const SPEC: Known = known![
    containers nodeName activeDeadlineSeconds affinity automountServiceAccountToken dnsConfig
    dnsPolicy enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID
    hostUsers hostname hostnameOverride imagePullSecrets initContainers nodeSelector os overhead
    preemptionPolicy priority priorityClassName readinessGates resourceClaims resources
    restartPolicy runtimeClassName schedulerName schedulingGates securityContext serviceAccount
    evictionResponders schedulingGroup serviceAccountName setHostnameAsFQDN shareProcessNamespace subdomain
    terminationGracePeriodSeconds tolerations topologySpreadConstraints volumes workloadRef
];
const CONTAINER: Known = known![
    name image ports args command env envFrom imagePullPolicy lifecycle livenessProbe
    readinessProbe resizePolicy resources restartPolicy restartPolicyRules securityContext
    startupProbe stdin stdinOnce terminationMessagePath terminationMessagePolicy tty volumeDevices
    volumeMounts workingDir
];
const STATUS: Known = known![
    phase podIP podIPs conditions allocatedResources containerStatuses ephemeralContainerStatuses
    extendedResourceClaimStatus hostIP hostIPs initContainerStatuses message nominatedNodeName
    observedGeneration qosClass reason resize resourceClaimStatuses resources startTime
    nodeAllocatableResourceClaimStatuses volumeHealth
];
const CONDITION: Known =
    known![type status lastProbeTime lastTransitionTime message observedGeneration reason];

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    Finished,
    Other,
}

pub fn pod(object: Field<'_>) -> Result<Decoded> {
    let meta = Meta::of(object.object(OBJECT)?)?;
    let status = object.get("status").object(STATUS)?;
    // A live pod that could not be read would escape its policies, so odd parts are skipped.
    let phase = status.skip_if_live(status.get("phase").word(&[
        ("Pending", Phase::Other),
        ("Running", Phase::Running),
        ("Succeeded", Phase::Finished),
        ("Failed", Phase::Finished),
        ("Unknown", Phase::Other),
    ]))?;
    let phase = phase.unwrap_or(Phase::Running);
    let mut ips = status.get("podIPs").each(|entry| entry.object(known![ip])?.get("ip").ip())?;
    if ips.is_empty() {
        ips.extend(status.get("podIP").ip()?);
    }
    let pod = Pod {
        uid: meta.annotations.get(MIRROR).written("a uid")?.or(meta.uid()?).map(Uid::of),
        // Without spare capacity, which adds up over all the pods of a cluster.
        ips: ips.to_vec(),
        ready: phase != Phase::Finished && ready(status)?.unwrap_or(phase == Phase::Running),
        terminating: meta.is_being_deleted(),
        finished: phase == Phase::Finished,
        ..template(object, &meta, object.get("metadata"), object.get("spec"))?
    };
    Ok(Decoded::Object(pod.into()))
}

/// `None` if the status states no conditions at all, as in a manifest that someone wrote.
fn ready(status: Field<'_>) -> Result<Option<bool>> {
    let mut ready = None;
    for condition in status.get("conditions").list()? {
        let condition = condition.object(CONDITION)?;
        if condition.get("type").text()? == Some("Ready") {
            let status = condition.get("status").text()?;
            return Ok(Some(status.is_some_and(|status| status.eq_ignore_ascii_case("True"))));
        }
        ready = Some(false);
    }
    Ok(ready)
}

/// A pod with no status, known by the name of `object`. `metadata` is the pod's own.
pub fn template(
    object: Field<'_>,
    meta: &Meta<'_>,
    metadata: Field<'_>,
    spec: Field<'_>,
) -> Result<Pod> {
    let spec = spec.object(SPEC)?;
    let mut ports = Vec::new();
    for container in spec.get("containers").list()? {
        ports.extend(
            container.object(CONTAINER)?.get("ports").each(|it| it.skip_if_live(port(it)))?,
        );
    }
    for container in spec.get("initContainers").list()? {
        let is_sidecar =
            container.object(CONTAINER)?.get("restartPolicy").text()? == Some("Always");
        if is_sidecar {
            ports.extend(container.get("ports").each(|it| it.skip_if_live(port(it)))?);
        }
    }
    let host_network = spec.get("hostNetwork").flag()?.unwrap_or(false);
    for port in ports.iter_mut().filter(|_| host_network) {
        port.host_port.get_or_insert(HostBinding { port: port.number, address: None });
    }
    let account = spec.get("serviceAccountName").name()?.or(spec.get("serviceAccount").name()?);
    Ok(Pod {
        key: meta.key()?,
        location: object.location(),
        created: meta.created()?,
        labels: metadata.get("labels").labels()?,
        account: account.filter(|name| name != "default").map(Into::into),
        overrides: redirect::overrides(metadata.get("annotations").map()?)?,
        owner_ref: meta.owner_ref()?,
        node: spec.get("nodeName").name()?,
        host_network,
        ports: ports.into(),
        ..Pod::default()
    })
}

fn port(entry: Field<'_>) -> Result<Option<ContainerPort>> {
    let entry = entry.object(known![containerPort name protocol hostPort hostIP])?;
    if !entry.get("containerPort").is_present() {
        let message = "this port has no `containerPort`, so it is passed over";
        entry.warn(message, "add its number; the API server refuses it without one");
        return Ok(None);
    }
    // No agent depends on these, so a bad one is no reason to refuse the pod.
    let address = entry.get("hostIP").ip().unwrap_or_default();
    let host_port = entry.get("hostPort").optional_port().unwrap_or_default();
    Ok(Some(ContainerPort {
        name: entry.get("name").name()?.unwrap_or_default(),
        protocol: entry.get("protocol").protocol()?,
        number: entry.get("containerPort").port()?,
        host_port: host_port.map(|port| HostBinding { port, address }),
    }))
}
