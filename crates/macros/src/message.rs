//! `#[conga::message]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::meta::ParseNestedMeta;
use syn::{DeriveInput, Error, LitStr, Result, Type, parse_quote};

use crate::archive::by_rkyv;

#[derive(Default)]
pub struct Options {
    reply: Option<Type>,
    name: Option<LitStr>,
    is_serde: bool,
}

impl Options {
    pub fn parse(&mut self, meta: ParseNestedMeta<'_>) -> Result<()> {
        if meta.path.is_ident("reply") {
            self.reply = Some(meta.value()?.parse()?);
        } else if meta.path.is_ident("name") {
            self.name = Some(meta.value()?.parse()?);
        } else if meta.path.is_ident("serde") {
            self.is_serde = true;
        } else {
            return Err(meta.error("expected `reply = Type`, `name = \"…\"` or `serde`"));
        }
        Ok(())
    }
}

pub fn expand(options: Options, mut item: DeriveInput) -> Result<TokenStream> {
    if let Some(lifetime) = item.generics.lifetimes().next() {
        return Err(Error::new_spanned(lifetime, "a message owns its data, so it takes no lifetime"));
    }
    let name = options.name.map_or_else(|| item.ident.to_string(), |name| name.value());
    let data = if options.is_serde { by_serde(&item, &name) } else { by_rkyv(&mut item, &name)? };
    let reply = options.reply.unwrap_or_else(|| parse_quote!(()));
    let (ident, generics) = (item.ident.clone(), item.generics.clone());
    let (parameters, arguments, bounds) = generics.split_for_impl();

    let mut as_message = generics.clone();
    let message_bounds: [syn::WherePredicate; 2] =
        [parse_quote!(Self: ::conga::Data), parse_quote!(#reply: ::conga::Data)];
    let fingerprint = if generics.params.is_empty() {
        quote! {
            static FINGERPRINT: ::conga::__private::Cached = ::conga::__private::Cached::new();
            FINGERPRINT.get(::conga::__private::fingerprint::<Self>)
        }
    } else {
        as_message.make_where_clause().predicates.extend(message_bounds);
        quote!(::conga::__private::cached_fingerprint::<Self>())
    };
    let message_bounds = &as_message.where_clause;

    let mut as_reply = generics.clone();
    as_reply.params.push(parse_quote!(__A: ::conga::actix::Actor));
    as_reply.params.push(parse_quote!(__M: ::conga::actix::Message<Result = Self>));
    let reply_parameters = as_reply.split_for_impl().0;

    Ok(quote! {
        #item
        #data

        impl #parameters ::conga::Message for #ident #arguments #message_bounds {
            const NAME: &'static str = #name;
            type Reply = #reply;

            #[inline]
            fn fingerprint() -> u64 {
                // This gives a clear error for a reply that cannot travel. The bound on `Reply` names only rkyv's
                // trait.
                const { ::conga::__private::message_field::<#reply>() };
                #fingerprint
            }

            #[inline]
            fn as_debug(this: &Self) -> ::std::option::Option<&dyn ::std::fmt::Debug> {
                use ::conga::__private::{IsDebug as _, IsNotDebug as _};
                (&::conga::__private::MaybeDebug(this)).get()
            }
        }

        impl #reply_parameters ::conga::actix::dev::MessageResponse<__A, __M> for #ident #arguments #bounds {
            fn handle(self, _: &mut __A::Context, answer: ::std::option::Option<::conga::actix::dev::OneshotSender<Self>>) {
                if let ::std::option::Option::Some(answer) = answer {
                    let _ = answer.send(self);
                }
            }
        }
    })
}

fn by_serde(item: &DeriveInput, name: &str) -> TokenStream {
    let (ident, mut generics) = (&item.ident, item.generics.clone());
    generics.make_where_clause().predicates.push(parse_quote!(
        Self: ::conga::__private::serde::Serialize + ::conga::__private::serde::de::DeserializeOwned + 'static
    ));
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let (archived, resolver) =
        (quote!(::conga::__private::ArchivedSerde::<Self>), quote!(::conga::__private::SerdeResolver));
    let result = |ok: &TokenStream| quote!(::std::result::Result<#ok, ::conga::rkyv::rancor::BoxedError>);
    let (written, read) = (result(&resolver), result(&quote!(Self)));
    quote! {
        impl #parameters ::conga::__private::Layout for #ident #arguments #bounds {
            fn describe(shape: &mut ::conga::__private::Shape) {
                shape.word(#name);
                shape.word("Serde");
            }
        }

        impl #parameters ::conga::Data for #ident #arguments #bounds {
            type Archived = #archived;
            type Resolver = #resolver;

            fn archive_parts<__S: ::conga::__private::Encode + ?Sized>(this: &Self, encoder: &mut __S) -> #written {
                #archived::write(this, encoder)
            }

            fn archive_into(_: &Self, resolver: #resolver, out: ::conga::rkyv::Place<#archived>) {
                resolver.resolve(out);
            }

            fn from_archive<__D: ::conga::__private::Decode + ?Sized>(archived: &#archived, decoder: &mut __D) -> #read {
                archived.read(decoder)
            }
        }
    }
}
