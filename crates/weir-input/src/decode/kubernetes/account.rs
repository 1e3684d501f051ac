//! ServiceAccounts.

use weir_model::ServiceAccount;

use crate::decode::context::{Decoded, Result};
use crate::decode::field::{Field, known};
use crate::decode::meta::Meta;

pub fn account(object: Field<'_>) -> Result<Decoded> {
    let known =
        known![apiVersion kind metadata secrets imagePullSecrets automountServiceAccountToken];
    let meta = Meta::of(object.object(known)?)?;
    let (key, labels) = (meta.key()?, meta.labels.labels()?);
    Ok(Decoded::Object(ServiceAccount { key, location: object.location(), labels }.into()))
}
