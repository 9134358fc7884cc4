import pg from 'pg';

const { REDIS_HOST = 'localhost', REDIS_PORT = 6379 } = process.env;

export const db = new pg.Pool();
export const connection = { host: REDIS_HOST, port: Number(REDIS_PORT) };
export const PAYMENT_API = 'http://localhost:4000';
