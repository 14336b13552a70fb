//! `conga::remote!`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::punctuated::Punctuated;
use syn::{Attribute, Error, Generics, Result, Token, Type, TypePath};

pub struct Declaration {
    pub has_own_thread: bool,
    pub borrows_across_awaits: bool,
    pub generics: Generics,
    pub actor: TypePath,
    pub messages: Punctuated<Type, Token![,]>,
}

impl Parse for Declaration {
    fn parse(input: ParseStream<'_>) -> Result<Self> {
        let attributes = input.call(Attribute::parse_outer)?;
        if let Some(other) = attributes.iter().find(|attribute| !attribute.path().is_ident("own_thread")) {
            return Err(Error::new_spanned(other, "expected `#[own_thread]`"));
        }
        let generics =
            if input.parse::<Option<Token![impl]>>()?.is_some() { input.parse()? } else { Generics::default() };
        let actor = input.parse()?;
        input.parse::<Token![:]>()?;
        let (has_own_thread, messages) = (!attributes.is_empty(), Punctuated::parse_terminated(input)?);
        Ok(Self { has_own_thread, borrows_across_awaits: false, generics, actor, messages })
    }
}

pub fn expand(
    Declaration { has_own_thread, borrows_across_awaits, generics, actor, messages }: Declaration,
) -> TokenStream {
    let (generics, _, bounds) = generics.split_for_impl();
    let name = actor.path.segments.last().map(|segment| segment.ident.to_string());
    let messages: Vec<_> = messages.iter().collect();
    let accepts =
        messages.iter().map(|message| quote!(impl #generics ::conga::Accepts<#message> for #actor #bounds {}));
    quote! {
        impl #generics ::conga::RemoteActor for #actor #bounds {
            const NAME: &'static str = #name;
            const TAKES_TELLS: bool = false #(|| ::core::mem::size_of::<<#messages as ::conga::Message>::Reply>() == 0)*;
            const HAS_OWN_THREAD: bool = #has_own_thread;
            const BORROWS_ACROSS_AWAITS: bool = #borrows_across_awaits;

            fn dispatch(&mut self, letter: ::conga::__private::Letter, context: &mut ::conga::actix::Context<Self>) {
                #(if letter.fingerprint() == <#messages as ::conga::Message>::fingerprint() {
                    return ::conga::__private::handle::<Self, #messages>(self, letter, context);
                })*
                ::conga::__private::refuse_unknown(letter);
            }
        }

        impl #generics ::conga::actix::Handler<::conga::__private::Inbox> for #actor #bounds {
            type Result = ();

            fn handle(&mut self, inbox: ::conga::__private::Inbox, context: &mut ::conga::actix::Context<Self>) {
                ::conga::actix::AsyncContext::spawn(context, inbox);
            }
        }

        #(#accepts)*
    }
}
