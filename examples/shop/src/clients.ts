import pg from 'pg';

export const db = new pg.Pool();
export const connection = { host: 'localhost', port: 6379 };
export const PAYMENT_API = 'http://localhost:4000';
